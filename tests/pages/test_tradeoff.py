"""Quality against cost and latency."""

from itertools import combinations

from tests.support.stored import ERROR, store_run

BENCHMARK = "/benchmark?name=support"


def test_every_contender_has_a_point_or_is_named_as_left_out(reader):
    def stored(model, scores, **more):
        store_run(reader.database, {"m": scores}, model=model, **more)

    stored("old", [0.9] * 6)
    for _ in range(30):
        stored("a", [0.5] * 6, target={"temperature": 0})
    stored("a", [0.4] * 6, target={"temperature": 1})
    stored("a", [1, 1, 1, ERROR, ERROR, ERROR], target={"temperature": 1})
    stored("flaky", [1, 1, 1, ERROR, ERROR, ERROR])
    stored("smoke", [1] * 5, new_run={"limited_from": 6})
    (section,) = reader.get(BENCHMARK).all("#tradeoff")
    assert section.texts("tbody bdi") == ["old", "a · temperature 0.0", "a · temperature 1.0"]
    assert [len(plot.all(".disc")) for plot in section.all(".plot")] == [3, 3]
    assert section.texts(".plot .unbeaten text") == ["1", "1"]
    smoke, flaky = section.texts("#left-out li")
    assert smoke.startswith("smoke") and smoke.endswith("only the first 5 of 6 cases.")
    assert flaky.startswith("flaky") and "50.0% of the cases are errors" in flaky
    assert len(reader.get(section.link("rank them")).all("tbody tr")) == 3


def test_ties_hide_no_point_and_only_the_cheapest_is_called_so(reader):
    for model, score, cost in [("b", 0.8, 2), ("a", 0.8, 1.99), ("c", 0.8, 2), ("best", 0.9, 9)]:
        store_run(reader.database, {"m": [score] * 4}, model=model, answer_cost=cost / 1000)
    (section,) = reader.get(BENCHMARK).all("#tradeoff")
    assert section.texts("tbody bdi")[:2] == ["best", "a"]
    merits = [row.texts("td")[-1] for row in section.all("tbody tr")]
    assert merits == ["Nothing cheaper scores as high; fastest", "Cheapest", "", ""]
    tied = [disc for disc in section.all(".plot")[0].all(".disc") if disc.texts("text") != ["1"]]
    shifts = {disc.texts("text")[0]: int(disc.all("g")[0]["transform"][12:-1]) for disc in tied}
    assert shifts["2"] == 0
    assert all(abs(one - other) >= 18 for one, other in combinations(shifts.values(), 2))


def test_seven_versions_look_different_and_an_unknown_cost_may_be_the_least(reader):
    for cost, model in enumerate("abcdefg"):
        store_run(reader.database, {"m": [0.5] * 2}, model=model, answer_cost=cost or None)
    page = reader.get(BENCHMARK)
    keys = page.all(".legend .key")[:7]
    assert len({(key["class"], key.all(".dot")[0]["d"]) for key in keys}) == 7
    assert "Cheapest of those whose cost is known" in page.texts("#tradeoff tbody tr")[0]
