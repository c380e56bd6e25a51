"""Runs side by side, then what changed against the first."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from evalq.reports.wording import delta, interval, p_value, run_label, score
from evalq.views.listing import add_standings
from evalq.views.page import Page
from evalq.views.text import Cell
from evalq_core.analysis.comparison_result import CaseChange, Comparison, Difference, RunComparison

_CASES_SHOWN = 3
_MOST_RUNS_WITH_CASES = 3
_TITLES = ("change", "95% interval", "p", "pairs", "")


def comparison_page(comparison: Comparison) -> Page:
    page = Page()
    add_standings(page, comparison.runs, comparison.pareto)
    reference, *others = comparison.runs
    for record, against in zip(others, comparison.comparisons, strict=True):
        page.heading(f"{run_label(record)} against {run_label(reference)}")
        add_differences(page, against.metrics)
        _add_slices(page, against)
        for note in against.notes:
            page.text(note, "yellow")
        for reason in against.reasons:
            page.text(f"Not comparable. {reason}", "red")
        fell = _in_turn(metric.fell for metric in against.metrics.values())
        if fell and len(others) <= _MOST_RUNS_WITH_CASES:
            add_cases(page, "Fell most", fell[:_CASES_SHOWN])
    return page


def add_differences(page: Page, differences: Mapping[str, Difference]) -> None:
    rows = [[name, *_figures(each)] for name, each in differences.items() if each.pairs]
    if rows:
        page.table(rows, "=><>><", ["metric", *_TITLES])


def add_cases(page: Page, heading: str, changes: Sequence[CaseChange]) -> None:
    page.heading(heading)
    for change in changes:
        scores = [value for value in (change.before, change.after) if value is not None]
        moved = f"{score(change.before)} -> " * (change.before is not None) + score(change.after)
        page.text(f"{change.id}: {change.metric} {moved if scores else ''}", "yellow")
        texts = {
            "input": change.input,
            "before": change.answer_before,
            "after": change.answer_after,
            "note": change.note,
        }
        for name, text in texts.items():
            if text is not None:
                page.excerpt(text or "(empty)", label=f"  {name:<8}", lines=2)


def _add_slices(page: Page, against: RunComparison) -> None:
    rows = [
        [f"{column}={value}", name, *_figures(difference)]
        for name, metric in against.metrics.items()
        for column, by_value in metric.slices.items()
        for value, difference in by_value.items()
    ]
    if rows:
        page.gap()
        page.table(
            sorted(rows, key=lambda row: str(row[0])), "=<><>><", ["slice", "metric", *_TITLES]
        )


def _figures(difference: Difference) -> list[str | Cell]:
    verdict = Cell("unclear" if difference.delta else "", "dim")
    if difference.significant and difference.delta:
        verdict = Cell("better", "green") if difference.delta > 0 else Cell("worse", "red")
    return [
        Cell(delta(difference.delta), "bold"),
        interval(difference.ci95, signed=True),
        p_value(difference.p),
        f"{difference.pairs:,}",
        verdict,
    ]


def _in_turn(by_metric: Iterable[list[CaseChange]]) -> list[CaseChange]:
    chosen: dict[str, CaseChange] = {}
    for change in filter(None, chain.from_iterable(zip_longest(*by_metric))):
        chosen.setdefault(change.id, change)
    return list(chosen.values())
