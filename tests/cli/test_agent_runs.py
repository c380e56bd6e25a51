import json
from pathlib import Path

import pytest

METRICS = [
    {"name": "reward", "kind": "column", "column": "reward"},
    {"name": "actions", "kind": "tool_calls", "extras": "forbid"},
]


def episode(task, trial, reward, calls):
    call = {"id": "c", "function": {"name": "book", "arguments": '{"seat": "<i>5</i>"}'}}
    work = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Seat held"},
    ]
    said = [
        ("system", "Be brief"),
        ("user", "A seat, please"),
        ("assistant", "4?"),
        ("user", "Yes"),
    ]
    messages = [{"role": role, "content": text} for role, text in said]
    return {
        "task_id": task,
        "trial": trial,
        "reward": reward,
        "expected_actions": [{"name": "book", "arguments": {"seat": 4}}, {"name": "pay"}],
        "messages": [*messages, *work * calls, {"role": "assistant", "content": "Done"}],
    }


def write(rewards, calls=1, **benchmark):
    rows = [
        episode(task, trial, reward, calls)
        for task, trials in enumerate(rewards)
        for trial, reward in enumerate(trials)
    ]
    Path("cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("a.yaml").write_text(
        json.dumps({"dataset": "cases.jsonl", "metrics": METRICS} | benchmark)
    )
    return "a.yaml"


def test_pass_rates_are_over_cases_and_can_be_gated(evalq):
    gate = {"reward": {"min_pass_all": {2: 0.7}, "min_pass_any": {2: 0.8}}}
    file = write([(1, 1, 1), (1, 0, 0), (1, 1, "")], gate=gate)
    reward = json.loads(evalq("run", file, "--json").out)["scores"]["reward"]
    assert [each["mean"] for each in reward["pass_all"].values()] == pytest.approx(
        [7 / 9, 2 / 3, 0.5]
    )
    assert [each["mean"] for each in reward["pass_any"].values()] == pytest.approx(
        [7 / 9, 8 / 9, 1]
    )
    assert [each["scored"] for each in reward["pass_all"].values()] == [3, 3, 2]
    assert reward["pass_all"]["1"]["ci95"] == pytest.approx(reward["ci95"])
    checks = json.loads(evalq("gate", "latest", "--json", expect=1).out)["checks"]
    verdicts = {check["rule"]: check["verdict"] for check in checks if "k" in check}
    assert verdicts == {"min_pass_all": "fail", "min_pass_any": "pass"}
    assert "needs 2 repeats" in evalq("run", write([(1,)], gate=gate), expect=2).err
    file = write([(1,)], target={"model": "gpt-5.6-terra"})
    assert "nothing of a target's" in evalq("run", file, expect=2).err


def test_a_conversation_is_shown_counted_and_compared(evalq):
    runs = [json.loads(evalq("run", write([(0, 1)], n), "--json").out) for n in (1, 2)]
    assert runs[1]["counts"] == {
        "turns": {"mean": 2, "total": 4},
        "tool_calls": {"mean": 2, "total": 4},
    }
    assert runs[1]["worst"][0]["input"] == "A seat, please"
    ids = [run["id"] for run in runs]
    assert "turns 2.0 -> 2.0, tool calls 1.0 -> 2.0" in evalq("compare", *ids).out
    text = " ".join(evalq("show", ids[1], "--case", "0").out.split())
    assert 'Call 1 book {"seat": "<i>5</i>"} wrong differs (actions) result Seat held' in text
    assert "wrong extra (actions)" in text and "Missing pay (actions)" in text
    assert 'seat: expected 4, got "<i>5</i>"' in text
    html = evalq("export", ids[1], "--format", "html", "--baseline", ids[0]).out
    for words in (
        "actions: differs",
        "actions: missing",
        "Result: Seat held",
        "pass^2",
    ):
        assert words in html
    assert "<i>5" not in html and html.count("A seat, please") >= 2
