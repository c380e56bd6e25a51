from evalq_core.metrics.registry import BUILT_IN
from tests.support.tiny_models import tiny_embedder, tiny_nli

CASES = [
    {"input": "Who sleeps?", "expected": "The cat sleeps.", "output": "The cat sleeps."},
    {"input": "How many?", "expected": "3", "output": "3"},
    {"input": "As JSON?", "expected": '{"cats": 3}', "output": '{"cats": 3}'},
]
PASSAGES = {"context": ["The cat sleeps.", "It rains."], "expected_context": ["The cat sleeps."]}
ACTIONS = {"tool_calls": [{"name": "look"}], "expected_tool_calls": [{"name": "look"}], "reward": 1}
CHECKS = {"checks": ["exact_match", "relevance", "similarity"]}
OPTIONS = {
    "column": {"column": "reward"},
    "regex": {"pattern": "cat"},
    "rubric": {"criteria": {"tone": {"description": "Polite.", "direction": "higher_is_better"}}},
}


def test_every_metric_scores_on_a_worker_and_reaches_every_report(site, tmp_path):
    nli, embedder = tiny_nli(tmp_path / "nli").model, tiny_embedder(tmp_path / "embedder").model
    metrics = [{"kind": kind, **OPTIONS.get(kind, {})} for kind in BUILT_IN]
    metrics += [
        {"name": "local_faithfulness", "kind": "faithfulness", "judge": nli},
        {"name": "local_similarity", "kind": "similarity", "embedder": embedder},
    ]
    file = site.benchmark(
        [case | PASSAGES | ACTIONS | CHECKS for case in CASES], metrics=metrics, nli=nli
    )

    scores = site.evalq("run", file, "--json").json["scores"]

    assert len(scores) == len(metrics)
    assert {
        name for name, score in scores.items() if score["errors"] or not score["scored"]
    } == set()
    for kind in ("csv", "markdown", "html"):
        report = site.evalq("export", "latest", "--format", kind).out.replace("\\", "")
        assert [name for name in scores if name not in report] == []
