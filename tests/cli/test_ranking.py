from evalq import Benchmark
from tests.support.stored import store_run


def test_runs_are_ranked_by_label_and_written_to_one_file(evalq, laptop, database):
    for model, right, cost in (("a|<b>", 19, 0.002), ("big", 20, 0.03), ("weak", 4, 0.001)):
        store_run(database, {"m": [n < right for n in range(20)]}, model=model, answer_cost=cost)
    names = ("weak", "big", "a|<b>")
    found = evalq("rank", *names, "--json").json
    assert [(run["label"], run["rank"], run["may_be_best"]) for run in found["ranking"]] == [
        ("big", [1, 2], True),
        ("a|<b>", [1, 2], True),
        ("weak", [3, 3], False),
    ]
    said = " ".join(evalq("rank", *names, "-o", "ranks.html").out.split())
    assert "2 of 3 may be the best. The cheapest of them is a|<b>, at $2.00" in said
    html = (laptop.folder / "ranks.html").read_text(encoding="utf-8")
    assert "a|&lt;b&gt;" in html and "a|<b>" not in html and "href" not in html
    evalq("rank", *names, "-o", "ranks.md")
    lines = (laptop.folder / "ranks.md").read_text(encoding="utf-8").splitlines()
    assert [line.count("|") for line in lines if line.startswith("|")] == [9] * 5
    assert ".html or .md" in evalq("rank", *names, "-o", "ranks.pdf", expect=2).err
    assert Benchmark("support", [{"input": "Why?"}]).rank().to_dict() == found


def test_a_group_of_three_prints_the_ranking(evalq, laptop):
    targets = [{"model": "gpt-5.6-terra", "prompt_version": f"v{n}"} for n in range(3)]
    out = evalq("run", laptop.benchmark(4, targets=targets, metrics=["token_f1"])).out
    assert "3 runs by token_f1, on 4 cases" in out and "Any of the 3 may be the best" in out
    assert len(evalq("rank", "latest", "--json").json["ranking"]) == 3


def test_split_by_makes_a_run_for_each_value_and_pairs_their_cases(evalq, laptop):
    for with_ids in (True, False):
        rows = [
            # Without ids, the two cases of each question are told apart by their topics.
            {"input": f"Why {n // 2}?", "topic": n % 2, "expected": "yes", "System": system}
            | {"output": "yes" if n < right else "no"}
            | ({"id": n} if with_ids else {})
            for n in range(12)
            for system, right in (("weak", 1), (7, 12))
        ]
        asked = ("run", laptop.dataset(rows), "--metric", "token_f1", "--split-by")
        runs = evalq(*asked, "system", "--json").json
        assert [(run["model"], run["cases"]) for run in runs] == [("weak", 12), ("7", 12)]
        found = evalq("rank", "weak", "--json").json
        assert [run["rank"] for run in found["ranking"]] == [[1, 1], [2, 2]] and not found["notes"]
    assert "Did you mean 'System'?" in evalq(*asked, "Sistem", expect=2).err
    assert "recorded answers" in evalq(*asked, "system", "--model", "gpt-5.6-terra", expect=2).err
