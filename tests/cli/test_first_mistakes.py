"""What a new user is likely to type, and the way that it is set right."""

import re
import shlex

import pytest


@pytest.mark.parametrize(
    ("system", "advice"),
    [
        ("Answer from {context}.", "`template`"),
        ("v1.txt", "`system_file`"),
        ('Reply as {"a": 1} or {name}. ' * 400, None),
    ],
    ids=["placeholder", "file", "fine"],
)
def test_a_system_prompt_that_was_meant_as_something_else(evalq, laptop, system, advice):
    (laptop.folder / "v1.txt").write_text("Be brief.")
    file = laptop.benchmark(2, target={"model": "gpt-5.6-terra", "system": system})
    said = evalq("run", file, "--dry-run").err
    assert advice in said if advice else "Warning" not in said


def test_a_model_that_is_a_path_needs_local_or_a_server(evalq, laptop):
    (laptop.folder / "minilm").mkdir()
    dry_run = ("run", laptop.dataset(2), "--dry-run")
    for flag, name in (("--embedder", "minilm"), ("--judge", "./nli"), ("--judge", "/srv/nli")):
        assert f"local/{name}" in evalq(*dry_run, flag, name, expect=2).err
    served = {"model": "/srv/llama", "base_url": "http://localhost:8000/v1"}
    evalq("run", laptop.benchmark(2, judge=served), "--dry-run")


def test_the_advised_rescore_makes_runs_comparable(evalq, laptop):
    run = ("run", laptop.dataset(2), "--json", "--metric")
    old = evalq(*run, "relevance", "--judge", "house-model").json
    new = evalq(*run, "relevance, token_f1").json
    assert list(new["scores"]) == ["relevance", "token_f1"]
    reason = evalq("gate", new["id"], "--baseline", old["id"], "--json", expect=3).json["reasons"][
        0
    ]
    rescored = evalq(*shlex.split(re.search("`evalq (.*?)`", reason)[1]), "--json").json
    assert rescored["scorers"] == new["scorers"]
