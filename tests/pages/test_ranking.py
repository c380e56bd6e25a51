"""Rank, with no run ticked."""

from tests.support.stored import ERROR, store_run

RANK = "/rank?benchmark=support"


def test_every_version_is_ranked_or_named_as_left_out(reader, evalq):
    def stored(scores, **more):
        return store_run(reader.database, {"m": scores, "n": [1] * 20}, model="a", **more).id

    stored([0.1] * 20, environment="prod", target={"temperature": 0})
    ids = [
        stored([0.9] * 20, environment="prod", target={"temperature": 0}),
        stored([0.6] * 20, environment="prod", target={"temperature": 1}),
        stored([0.3] * 20, environment="staging", target={"temperature": 0}),
    ]
    stored([1] * 10 + [ERROR] * 10, prompt_version="flaky")
    page = reader.get(RANK)
    names = ["temperature 0.0 · prod", "temperature 1.0 · prod", "staging"]
    rows = [row.text for row in page.all("tbody th")]
    for row, name, run_id in zip(rows, names, ids, strict=True):
        assert row.startswith(f"a · {name} {run_id[:8]}")
    ranking = evalq("rank", *ids, "--json").json["ranking"]
    assert page.texts("tbody b") == [f"{run['mean']:.3f}" for run in ranking]
    for shown in (page, reader.get(page.link("Download"))):
        (note,) = shown.texts(".warn")
        assert note.startswith("Left out: a · flaky") and "50.0% of the cases are errors" in note
    assert reader.get(page.all(".pills a")[1]["href"]).texts("h1") == ["3 runs by n, on 20 cases"]


def test_one_version_asks_for_runs_to_be_ticked(reader):
    for _ in range(2):
        store_run(reader.database, {"m": [1] * 4})
    refusal = reader.client.get(RANK)
    assert refusal.is_client_error and "Tick the runs to rank" in refusal.text
