"""Runs that stop once their gate is decided."""

import json
from pathlib import Path

import pytest

from evalq import Benchmark
from evalq_core.errors import InputError

CASES = 400


def rows(wrong=lambda n: False, count=CASES):
    return [
        {"id": f"c{n}", "input": f"Q{n}", "expected": "yes", "output": "no" if wrong(n) else "yes"}
        | {"kind": "rare" if n < 4 else "usual"}
        for n in range(count)
    ]


def benchmark(wrong=lambda n: False, **gate):
    return Benchmark("b", rows(wrong), metrics=["exact_match"], gate=gate, until_decided=True)


@pytest.fixture
def baseline():
    """With nothing to decide on, the first run takes every case."""
    record = benchmark().run()
    benchmark().pin_baseline(record)
    return record


def test_a_drop_stops_the_run_and_resume_finishes_it(baseline, evalq):
    worse = benchmark(lambda n: n % 2 == 0)
    record = worse.run()
    after, score = record.stopped_early.after, record.scores["exact_match"]
    assert (record.status, record.stopped_early.verdict) == ("complete", "fail")
    assert (score.scored, score.skipped) == (after, CASES - after)
    assert after < CASES
    assert worse.gate().verdict == "fail"
    (compared,) = worse.compare(baseline, record).comparisons
    assert compared.metrics["exact_match"].finding == "worse"
    for notes in (record.notes, worse.gate().notes, compared.notes):
        assert f"rest on {after} of {CASES} cases" in " ".join(notes)
    with pytest.raises(InputError, match="evalq resume"):
        worse.pin_baseline(record)

    other = worse.run(until_decided=False)
    worse.pin_baseline(other)
    assert worse.gate(record).baseline.id == baseline.id
    assert worse.gate(record, other).verdict == "incomplete"

    finished = worse.resume(record)
    assert finished.stopped_early is None
    assert finished.scores == other.scores
    worse.pin_baseline(finished)


def test_a_margin_passes_early_but_only_with_every_other_rule(baseline):
    margin = {"max_drop": 0.1, "min": 0.5}
    passing = benchmark(exact_match=margin)
    assert passing.run().stopped_early.verdict == "pass"
    assert passing.gate().verdict == "pass"

    assert benchmark(exact_match=margin, max_preference_drop=0.1).run().stopped_early is None
    sliced = benchmark(exact_match=margin | {"slices": [{"by": "kind"}]}).run()
    assert sliced.stopped_early is None
    assert sliced.scores["exact_match"].scored == CASES
    assert "exact_match for each kind with no max_drop" in " ".join(sliced.notes)


def test_cases_that_must_pass_go_first():
    one_broken = benchmark(lambda n: n == 399, exact_match={"must_pass": ["c399"]})
    assert one_broken.run().stopped_early.after < CASES / 2
    assert [case.id for case in one_broken.gate().broken] == ["c399"]


def test_a_judge_is_not_shown_a_run_that_stopped_short_of_its_answers():
    rules = {"exact_match": {"min": 0.9}}
    wrong = Benchmark(
        "b", rows(count=120), target=lambda question: "no", metrics=["exact_match"], gate=rules
    )
    with pytest.raises(InputError, match="evalq resume"):
        wrong.prefer(benchmark().run(), wrong.run(until_decided=True))


def test_a_stopped_target_is_called_for_no_more_and_its_archive_keeps_the_decision(
    site, provider, evalq, monkeypatch
):
    cases = [{key: row[key] for key in ("id", "input", "expected")} for row in rows(count=300)]
    rules = {"exact_match": {"min": 0.9}}
    file = site.benchmark(
        cases, target={"model": "gpt-5.6-terra"}, metrics=["exact_match"], gate=rules
    )
    record = site.ask("run", file, "--until-decided")
    after = record["stopped_early"]["after"]
    assert len(provider.ledger) == record["target"]["answers"] == after < 300
    site.evalq("export", "latest", "--format", "archive", "--output", "run.evalq")
    assert site.ask("resume", "latest")["scores"]["exact_match"]["scored"] == 300
    assert len(provider.ledger) == 300

    monkeypatch.setenv("EVALQ_DATABASE_URL", "sqlite:///elsewhere.db")
    evalq("import", "run.evalq")
    gate = json.loads(evalq("gate", "latest", "--json", expect=1).out)
    assert gate["run"]["stopped_early"] == record["stopped_early"]
    for kind in ("html", "markdown", "junit"):
        evalq("export", "latest", "--format", kind, "--output", f"report.{kind}")
        assert f"rest on {after} of 300 cases" in Path(f"report.{kind}").read_text()
