"""The work that the faults interrupt: a generation, a judge call and a similarity a case."""

METRICS = ("relevance", "similarity")
TASKS_A_CASE = 1 + len(METRICS)


def write_benchmark(site, name, cases):
    """No two cases share a text, in any benchmark, so a text that is seen twice was repeated."""
    rows = [
        {
            "id": f"{name}-{number}",
            "input": f"When does ferry {number} of the {name} line leave?",
            "context": f"Ferry {number} leaves from pier {number % 7} at {number % 24} o'clock.",
            "expected": f"Ferry {number} of the {name} line leaves at {number % 24} o'clock.",
        }
        for number in range(cases)
    ]
    target = {"model": "gpt-5.6-terra"}
    return site.benchmark(rows, name, target=target, metrics=list(METRICS), cache=False)
