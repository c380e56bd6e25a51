"""An agent's answer is its whole conversation, wherever it is shown or saved."""

import json
from pathlib import Path

import pytest

from evalq.web.pages import links

AGENT = """
def answer(question, messages):
    calls = [] if question == "Thanks." else [{"name": "reserve", "arguments": {"at": "pier"}}]
    return {"output": "Done.", "tool_calls": calls}
"""
METRICS = [{"name": "calls", "kind": "tool_calls", "extras": "forbid"}]


def episode(tool):
    call = {"id": "1", "type": "function", "function": {"name": tool, "arguments": "{}"}}
    return {
        "id": "a",
        "expected_tool_calls": [{"name": "reserve"}],
        "messages": [
            {"role": "system", "content": "You work for a ferry line."},
            {"role": "user", "content": "A bike, please."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "R-17"},
            {"role": "assistant", "content": "Done."},
        ],
    }


def test_labelling_and_comparing_show_the_conversation(reader, evalq, laptop):
    before, after = (
        evalq("run", laptop.benchmark([episode(tool)], metrics=METRICS), "--json").json["id"]
        for tool in ("reserve", "cancel")
    )
    (dealt,) = reader.get(links.run(after, "/labelling")).all("#dealt")
    assert "cancel" in dealt.text and "R-17" in dealt.text and "extra" not in dealt.text
    assert dealt.texts(".speaker") == ["User", "Assistant"]
    assert dealt.text.index("Assistant") < dealt.text.index("cancel")

    (moved,) = reader.get(links.comparison(before, after)).all("#moved article")
    assert moved.texts("h3 bdi") == ["A bike, please."]
    assert "The last replies are the same." in moved.text


@pytest.mark.parametrize(("expected", "score"), [([], 0), ([{"name": "reserve"}], 1)])
def test_a_saved_case_scores_as_its_answer_did(reader, evalq, laptop, expected, score):
    Path("agent.py").write_text(AGENT)
    live = {"metrics": METRICS, "target": {"python": "agent.py:answer"}}

    def run(row, **settings):
        record = evalq("run", laptop.benchmark([row], **settings), "--json").json
        assert record["scores"]["calls"]["mean"] == score
        return record["id"]

    row = {"id": "a", "input": "A bike.", "turns": ["Thanks."], "expected_tool_calls": expected}
    first = run(row, **live)
    saved = json.loads(reader.client.get(links.run(first, "/case.jsonl", id="a")).text)
    if not score:
        below = json.loads(evalq("export", first, "--below", "calls=1").out)
        assert below["messages"] == saved["messages"]
        again = run(saved, **live)
        assert "Expected answer" not in reader.get(links.case(again, "a")).text
    run(saved, metrics=METRICS)
