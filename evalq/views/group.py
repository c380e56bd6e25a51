"""Runs that were started together, as one summary: their scores, and what changed."""

from collections.abc import Iterator, Sequence

from evalq.reports.wording import SHORT_ID, money
from evalq.views.comparison import add_case, add_changes, fell_most
from evalq.views.labels import margin
from evalq.views.listing import add_standings
from evalq.views.page import Page
from evalq.views.ranking import ranking_page
from evalq.views.scores import add_scores_of_each
from evalq.views.summary import target_trouble, uncounted
from evalq_core.analysis.comparison_result import Comparison
from evalq_core.analysis.ranking import Ranking
from evalq_core.record import RunRecord
from evalq_core.wording import count


def group_page(comparison: Comparison) -> Page:
    benchmarks = dict.fromkeys(record.benchmark for record in comparison.runs)
    runs = comparison.runs if len(benchmarks) == 1 else list(map(_named, comparison.runs))
    reference, *others = runs
    page = Page()
    page.excerpt(f"{', '.join(benchmarks)}: {count(len(runs), 'run')} complete", "bold")
    add_standings(page, runs, comparison.pareto, means=False)
    page.gap()
    add_scores_of_each(page, runs)
    for record, against in zip(others, comparison.comparisons, strict=True):
        add_changes(page, record, reference, against)
    page.gap()
    if len(others) == 1 and (fell := fell_most(comparison.comparisons[0])):
        add_case(page, fell[0], "Fell most: ")
    _add_ending(page, runs)
    return page.fit_screen()


def ranked_group_page(ranking: Ranking, runs: Sequence[RunRecord]) -> Page:
    page = ranking_page(ranking)
    total = _sum([record.cost.total for record in runs])
    spent = _sum([record.cost.spent for record in runs])
    aside = "" if spent == total else f"; these runs spent {money(spent)}"
    page.text(f"{money(total)} in all{aside}", label=margin("Cost"))
    _add_ending(page, runs)
    return page


def _sum(amounts: Sequence[float | None]) -> float | None:
    return None if None in amounts else sum(filter(None, amounts))


def _add_ending(page: Page, runs: Sequence[RunRecord]) -> None:
    reference = runs[0]
    whose: dict[str, list[str]] = {}
    for record in runs:
        for caveat in _caveats(record):
            whose.setdefault(caveat, []).append(record.id[:SHORT_ID])
    for caveat, ids in whose.items():
        subject = "Each run" if len(ids) == len(runs) else ", ".join(ids)
        page.text(f"{subject}: {caveat}", "yellow", margin("Note"))
    named = [reference] if all(record.group == reference.group for record in runs) else runs
    page.verbatim(f"evalq compare {' '.join(r.id for r in named)}", "cyan", margin("Next"))


def _named(record: RunRecord) -> RunRecord:
    """Runs of several benchmarks, such as two datasets, may differ in nothing but that name."""
    label = " ".join(filter(None, (record.benchmark, record.prompt_version)))
    return record.model_copy(update={"prompt_version": label})


def _caveats(record: RunRecord) -> Iterator[str]:
    yield from uncounted(record.cost)
    if record.target and (trouble := target_trouble(record.target)):
        yield trouble
    yield from record.notes
