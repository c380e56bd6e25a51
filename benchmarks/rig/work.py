"""The work that is timed: its cases, its benchmark file, and proof that it was done."""

import json
import sys

SLOTS = 64
DELAY = 0.2
MODEL = "gpt-5.6-terra"
EMBEDDER = "text-embedding-3-large"
SYSTEM = "Answer in two sentences at most."
JUDGED = {"judge": MODEL, "embedder": EMBEDDER, "metrics": ["relevance", "similarity"]}
GENERATED = {"target": {"model": MODEL, "system": SYSTEM}, **JUDGED}
WARM_UP_CASES = 8


def cases(count, recorded=False):
    """No two texts are equal, so that nothing is saved by noticing repeats."""
    for number in range(count):
        case = {
            "id": f"case-{number}",
            "input": f"I placed order {number} on Monday. When does it leave, and can I track it?",
            "expected": f"Order {number} leaves within two working days. We email a tracking link.",
        }
        if recorded:
            case["output"] = f"Order {number} should leave by Wednesday, with a link to track it."
        yield case


def write_cases(folder, count, recorded=False):
    path = folder / "cases.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps(case) + "\n" for case in cases(count, recorded))
    return path


def write_benchmark(folder, count, settings):
    dataset = write_cases(folder, count, recorded="target" not in settings)
    path = folder / "speed.yaml"
    path.write_text(json.dumps({"name": "speed", "dataset": dataset.name, **settings}))
    return path


def require_all_scored(tool, scores, metrics, count):
    scored = {name: scores.get(name, {}).get("scored", 0) for name in metrics}
    if set(scored.values()) != {count}:
        sys.exit(f"{tool} did not score all {count} cases: {scored}")


def require_fair_calls(tool, provider, count):
    """For generated and judged cases: an answer and a verdict each, within the slots."""
    if provider.peak_in_flight > SLOTS:
        sys.exit(f"{tool} had {provider.peak_in_flight} calls in flight, more than {SLOTS}.")
    if failed := [entry for entry in provider.ledger if entry.status != 200]:
        sys.exit(f"{tool} had {len(failed)} requests refused, the first to {failed[0].path}.")
    if (made := len(model_calls(provider))) != 2 * count:
        sys.exit(f"{tool} made {made} language-model calls for {count} cases, not two each.")


def model_calls(provider):
    return [entry for entry in provider.ledger if entry.model == MODEL]


def embedding_requests(provider):
    return [entry for entry in provider.ledger if entry.model == EMBEDDER]
