"""The main job, through the real command and a real worker, on both set-ups."""

import json

import pytest

from tests.support.provider import HANG, Say, content_filter, error
from tests.support.servers import wait_until

MODEL = {"model": "gpt-5.6-terra", "system": "Be brief.", "prompt_version": "v2"}


def exported(site, run="latest"):
    lines = site.evalq("export", run, "--format", "jsonl").out.split("\n")
    return [json.loads(line) for line in lines if line]


def test_a_dataset_goes_in_and_a_record_comes_out(site, provider):
    provider.delay = 0.02
    provider.script = lambda request: (
        Say(f"Noon, for {request.user[-30:]}", usage={"input": 900, "cached": 500, "output": 80})
        if request.kind == "responses" and not request.schema
        else None
    )
    file = site.benchmark(40, target=MODEL)

    run = site.evalq("run", file, "--json").json

    assert (run["status"], run["cases"]) == ("complete", 40)
    assert (run["model"], run["prompt_version"]) == ("gpt-5.6-terra", "v2")
    assert list(run["scores"]) == ["similarity", "relevance", "faithfulness"]
    rows = exported(site)
    assert [row["id"] for row in rows] == [f"case-{n}" for n in range(40)]
    for name, summary in run["scores"].items():
        values = [v for row in rows if (v := row["scores"][name]["value"]) is not None]
        assert (summary["scored"], summary["errors"]) == (len(values), 0)
        assert summary["scored"] + summary["skipped"] == 40
        assert summary["mean"] == pytest.approx(sum(values) / len(values))
        assert summary["ci95"][0] <= summary["mean"] <= summary["ci95"][1]
    assert run["latency"]["p50"] >= 0.02
    assert run["cost"]["total"] == pytest.approx(provider.cost)
    assert run["cost"]["answers"] == pytest.approx(40 * (400 * 2 + 500 * 0.2 + 80 * 12) / 1e6)
    assert provider.summary()["paths"]["/v1/embeddings"] < 40

    provider.reset()
    again = site.ask("run", file)
    assert (again["scores"], again["cost"]["scoring"]) == (run["scores"], 0)
    assert len(provider.ledger) == 40, "answers are generated again, and nothing else is"

    provider.reset()
    rescored = site.ask("rescore", run["id"], "--metric", "token_f1")
    assert provider.ledger == []
    assert (rescored["latency"], rescored["scores"]["token_f1"]["scored"]) == (run["latency"], 40)
    assert (rescored["cost"]["answers"], rescored["cost"]["spent"]) == (run["cost"]["answers"], 0)


def test_failures_are_retried_or_counted_and_never_scored(site, provider):
    def script(request):
        if "ferry 1 " in request.text:
            return content_filter()
        if "ferry 2 " in request.text:
            return error(500)
        if "ferry 3 " in request.text:
            return "I would give it a five."
        if "ferry 4 " in request.text and request.attempt == 1:
            return HANG
        return error(503) if "ferry 5 " in request.text and request.attempt < 3 else None

    provider.script = script
    judge = {"model": "gpt-5.6-terra", "timeout": 3}
    file = site.benchmark(8, metrics=["relevance"], judge=judge, max_attempts=3)

    run = site.ask("run", file, expect=3)

    assert run["status"] == "complete"
    assert (run["scores"]["relevance"]["scored"], run["scores"]["relevance"]["errors"]) == (5, 3)
    assert run["cost"]["total"] == pytest.approx(provider.cost)
    asked = [sum(f"ferry {n} " in r.text for r in provider.requests) for n in (1, 2)]
    assert asked == [1, 3]
    unusable = exported(site)[3]["scores"]["relevance"]
    assert (unusable["status"], unusable["value"]) == ("error", None)
    assert "give it a five" in unusable["details"]["raw_reply"]

    provider.script = None
    provider.reset()
    mended = site.ask("resume", "latest", "--retry-errors")
    assert (mended["scores"]["relevance"]["scored"], len(provider.ledger)) == (8, 3)


def test_a_failed_answer_is_an_error_of_every_metric_and_retries_are_not_hidden(site, provider):
    def script(request):
        if "ferry 0 " in request.text:
            return content_filter()
        return error(502) if "ferry 1 " in request.text and request.attempt == 1 else None

    provider.script = script
    file = site.benchmark(4, target=MODEL, metrics=["token_f1", "exact_match"])
    run = site.ask("run", file, expect=3)
    assert [summary["target_errors"] for summary in run["scores"].values()] == [1, 1]
    assert (run["target"]["failures"], run["target"]["first_attempt_failure_rate"]) == (1, 0.5)

    provider.script = None
    mended = site.ask("resume", "latest", "--retry-errors")
    assert [summary["scored"] for summary in mended["scores"].values()] == [4, 4]
    assert mended["target"]["first_attempt_failure_rate"] == 0.5


def test_repeats_are_generated_apart_within_the_concurrency(site, provider):
    provider.delay = 0.1
    file = site.benchmark(10, target=MODEL, metrics=["token_f1"])
    run = site.ask("run", file, "--repeats", 3, "--concurrency", 3)
    assert (len(provider.ledger), run["scores"]["token_f1"]["scored"]) == (30, 10)
    assert provider.peak_in_flight in (2, 3)


def test_any_text_completes(site, provider):
    texts = [
        "a\0b \x1b[31m \ud83d",
        "{# {{ x }} {context}",
        "图书馆九点开门。",
        " \n",
        "</answer> ]]>",
    ]
    rows = [
        {"id": f"t{n}", "input": f"Say {text}", "output": text, "expected": "x", "context": "c"}
        for n, text in enumerate(texts)
    ]
    run = site.evalq("run", site.dataset(rows), "--json").json
    assert [summary["errors"] for summary in run["scores"].values()] == [0, 0, 0]
    assert [row["output"] for row in exported(site)] == texts


def test_a_users_own_target_and_metric_run_on_the_worker(site):
    (site.folder / "mine.py").write_text(
        "def answer(input):\n"
        "    return input.upper()\n"
        "def loud(output):\n"
        "    return float('nan') if 'FERRY 0' in output else output.isupper()\n"
    )
    file = site.benchmark(30, target={"python": "mine:answer"}, metrics=["mine:loud"])
    run = site.evalq("run", file, "--json").json
    loud = run["scores"]["loud"]
    assert (loud["mean"], loud["scored"], loud["errors"]) == (1, 29, 1)
    assert run["cost"]["unmetered_answers"] == 30


def test_four_processes_share_one_sqlite_file(laptop):
    file = laptop.benchmark(150, target=MODEL, metrics=["relevance", "token_f1"])
    processes = [laptop.spawn("run", file, "--json") for _ in range(4)]
    wait_until(lambda: all(p.poll() is not None for p in processes), 150, "the four runs")
    assert [p.returncode for p in processes] == [0] * 4, [p.log.read_text() for p in processes]
    assert not any("locked" in process.log.read_text() for process in processes)
    runs = laptop.ask("list")
    assert [run["progress"]["done"] for run in runs] == [450] * 4
