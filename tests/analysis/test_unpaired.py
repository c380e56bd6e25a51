"""Runs on different cases."""

import json

import pytest

from evalq import Benchmark


def day(name, count, right, **settings):
    rows = [
        {"input": f"{name} {n}", "expected": "a", "output": "a" if n % 10 < right else "b"}
        | {"language": "fr" if n < count / 2 else "en"}
        for n in range(count)
    ]
    return Benchmark("traffic", rows, metrics=["exact_match"], slices=["language"], **settings)


def test_other_cases_are_compared_only_when_asked(evalq):
    day("Monday", 200, 8).run()
    evalq("baseline", "latest")
    day("Tuesday", 60, 3).run()
    assert "--unpaired" in evalq("compare", "latest~1", "latest", expect=2).out
    assert "--unpaired" in evalq("gate", "latest", expect=3).out

    compared = json.loads(evalq("compare", "latest~1", "latest", "--unpaired", "--json").out)
    found = compared["comparisons"][0]["metrics"]["exact_match"]
    assert (found["pairs"], found["cases_before"], found["cases_after"]) == (0, 200, 60)
    assert (found["delta"], found["significant"]) == (pytest.approx(-0.5), True)
    assert found["slices"]["language"]["fr"]["cases_after"] == 30
    for command, code in ((["compare", "latest~1"], 0), (["gate"], 1)):
        said = " ".join(evalq(*command, "latest", "--unpaired", expect=code).out.split())
        assert "60 against 200" in said
        assert "the traffic has changed rather than the application" in said


def test_the_key_gates_samples_and_their_slices():
    rules = {"exact_match": {"max_drop": 0.3, "slices": [{"by": "language"}]}}
    monday = day("Monday", 200, 8)
    monday.pin_baseline(monday.run())
    for right, verdict in ((8, "pass"), (3, "fail")):
        later = day("Tuesday", 60, right, paired=False, gate=rules)
        gate = later.gate(later.run())
        assert [check.verdict for check in gate.checks] == [verdict] * 3
