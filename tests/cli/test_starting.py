import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from evalq.starter import _scalar
from tests.support.deploys import Endpoint
from tests.support.traces import export, rag


def means(evalq, file="benchmark.yaml"):
    record = evalq("run", file, "--json").json
    return {name: score["mean"] for name, score in record["scores"].items()}


def test_from_nothing_it_runs_with_no_key_and_overwrites_nothing(evalq, monkeypatch, provider):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "evalq run benchmark.yaml" in evalq("init").out
    assert means(evalq) == {"token_f1": pytest.approx((1 + 0.8 + 0) / 3)}
    assert not provider.ledger

    Path("cases.jsonl").write_text(mine := '{"input": "Mine?", "output": "Yes"}\n')
    written = Path("benchmark.yaml").read_text()
    assert "already exists" in evalq("init", expect=2).err
    assert "set OPENAI_API_KEY" in evalq("init", "-o", "other.yaml").out
    assert (Path("benchmark.yaml").read_text(), Path("cases.jsonl").read_text()) == (written, mine)


def test_from_a_dataset_it_names_the_columns_and_takes_the_metrics_they_allow(evalq):
    Path("no: #1.csv").write_text('Question,Best Answer,"to\npic: x"\nWhen?,At six,ferries\n')
    evalq("init", "no: #1.csv", "--column", "expected=Best Answer", "-o", "evals/ferry.yaml")
    text = Path("evals/ferry.yaml").read_text()
    assert "The cases have input, expected." in text and r'"to\npic: x"' in text
    assert yaml.safe_load(text)["dataset"] == "../no: #1.csv"
    assert list(means(evalq, "evals/ferry.yaml")) == ["token_f1", "correctness", "relevance"]


def test_from_a_url_it_calls_the_application_only_when_it_is_run(evalq):
    with Endpoint(lambda request: (200, {"output": "Lisbon"})) as application:
        files = evalq("init", application.url, "--json").json["files"]
        assert files == ["benchmark.yaml", "cases.jsonl"] and not application.seen
        assert means(evalq)["token_f1"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["localhost:8080"], "starts with http://"),
        (["https://me:hunter2@example.com"], "holds a credential"),
        (["."], "evalq draft"),
        (["-o", "benchmark.json"], "ends in .yaml"),
        (["odd.jsonl"], "--column"),
    ],
)
def test_a_mistake_writes_nothing(evalq, arguments, said):
    Path("odd.jsonl").write_text(json.dumps({"frage": "Wann?"}))
    error = evalq("init", *arguments, expect=2).err
    assert said in error and "hunter2" not in error
    assert [path.name for path in Path().iterdir()] == ["odd.jsonl"]


@given(st.text() | st.sampled_from(["no", "1.10", "a: b", "2026-01-01", "~", " a", "- a", "..."]))
def test_any_name_is_written_on_one_line_and_reads_back(name):
    assert len(_scalar(name).splitlines()) == 1
    assert yaml.safe_load(f"key: {_scalar(name)}") == {"key": name}


@pytest.mark.parametrize(
    ("row", "scores"),
    [
        ({"checks": [{"kind": "contains", "text": "Cod"}]}, {"checks": 1}),
        ({"choices": ["Eel", "Cod"], "expected": "B"}, {"exact_match": 1}),
        ({"expected_tool_calls": [{"name": "fish"}], "tool_calls": []}, {"tool_calls": 0}),
        ({"expected": "Cod", "checks": "by Ann"}, {"token_f1": 1}),
    ],
)
def test_it_scores_what_the_cases_say_is_right(evalq, monkeypatch, row, scores):
    monkeypatch.delenv("OPENAI_API_KEY")
    Path("cases.jsonl").write_text(json.dumps({"input": "Which?", "output": "Cod"} | row))
    evalq("init")
    assert means(evalq) == scores


def test_it_says_what_it_left_out_of_the_dataset(evalq):
    Path("traces.jsonl").write_text(json.dumps(export(rag(1) + rag(2)[1:])))
    assert "1 trace left out" in evalq("init", "traces.jsonl").err


def test_a_quizs_answers_are_the_right_ones_and_not_recorded_ones(evalq, provider):
    Path("quiz.csv").write_text("question,A,B,C,answer\nWhich is a fish?,Cat,Cod,Cow,B\n")
    provider.script = lambda request: None if request.schema else "Cod"
    evalq("init", "quiz.csv")
    assert means(evalq)["exact_match"] == 1


def test_an_address_with_no_scheme_is_not_taken_for_a_second_dataset(evalq, laptop):
    cases = laptop.dataset([{"input": "Why?", "expected": "So."}])
    assert "starts with http://" in evalq("init", cases, "localhost:8080/chat", expect=2).err
