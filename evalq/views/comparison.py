"""Runs side by side, then what changed against the first."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from evalq.reports.wording import delta, interval, p_value, run_label, score
from evalq.views.labels import margin
from evalq.views.listing import add_standings
from evalq.views.page import Page
from evalq.views.table import Row
from evalq.views.text import StyledText
from evalq_core.analysis.comparison_result import CaseChange, Comparison, Difference, RunComparison
from evalq_core.record import RunRecord

_CASES_SHOWN = 3
_LOST_NAMED = 5
_MOST_RUNS_WITH_CASES = 3
_TITLES = ("change", "95% interval", "p")


def comparison_page(comparison: Comparison) -> Page:
    page = Page()
    add_standings(page, comparison.runs, comparison.pareto)
    reference, *others = comparison.runs
    for record, against in zip(others, comparison.comparisons, strict=True):
        add_changes(page, record, reference, against)
        _add_slices(page, against)
        if (fell := fell_most(against)) and len(others) <= _MOST_RUNS_WITH_CASES:
            add_cases(page, "Fell most", fell[:_CASES_SHOWN])
    return page


def add_changes(
    page: Page, record: RunRecord, reference: RunRecord, against: RunComparison
) -> None:
    page.heading(f"{run_label(record)} against {run_label(reference)}")
    add_differences(page, against.metrics)
    if moves := [
        f"{name.replace('_', ' ')} {reference.counts[name].mean:,.1f} -> "
        f"{record.counts[name].mean:,.1f}"
        for name in record.counts
        if name in reference.counts
    ]:
        page.text(f"Per answer: {', '.join(moves)}")
    for name, difference in against.metrics.items():
        if difference.remark:
            page.text(f"{name}: {difference.remark}", "dim")
        if lost := difference.lost_ids:
            named = f"{name}: {len(lost):,} no longer scored: {', '.join(lost[:_LOST_NAMED])}"
            page.excerpt(named + (", ..." if len(lost) > _LOST_NAMED else ""), "yellow")
    for note in against.notes:
        page.text(note, "yellow")
    for reason in against.reasons:
        page.text(f"Not comparable. {reason}", "red")


def add_differences(page: Page, differences: Mapping[str, Difference]) -> None:
    rows: list[Row] = [
        [name, *_figures(each), *_moves(each), _verdict(each)]
        for name, each in differences.items()
        if each.size
    ]
    if any(each.pairs for each in differences.values()):
        page.table(rows, "=><>>>><", ["metric", *_TITLES, "pairs", "rose", "fell", ""])
    elif rows:
        page.table(rows, "=><>><", ["metric", *_TITLES, "cases", ""])


def add_cases(page: Page, heading: str, changes: Sequence[CaseChange]) -> None:
    page.heading(heading)
    for change in changes:
        add_case(page, change)


def add_case(page: Page, change: CaseChange, label: str = "") -> None:
    moved = "" if change.after is None else score(change.after)
    if change.before is not None:
        moved = f"{score(change.before)} -> {score(change.after)}"
    page.text(f"{change.id}: {change.metric} {moved}", "yellow", label)
    texts = {
        "input": change.question or change.input,
        "before": change.answer_before,
        "after": change.answer_after,
        "note": change.note,
    }
    for name, text in texts.items():
        if text is not None:
            page.excerpt(text or "(empty)", label=margin(f"  {name}"), lines=2)


def _add_slices(page: Page, against: RunComparison) -> None:
    rows = [
        [f"{column}={value}", name, *_figures(difference), _verdict(difference)]
        for name, metric in against.metrics.items()
        for column, by_value in metric.slices.items()
        for value, difference in by_value.items()
    ]
    if rows:
        page.gap()
        rows.sort(key=lambda row: str(row[0]))
        counted = "pairs" if any(each.pairs for each in against.metrics.values()) else "cases"
        page.table(rows, "=<><>><", ["slice", "metric", *_TITLES, counted, ""])


def _figures(difference: Difference) -> list[str | StyledText]:
    return [
        StyledText(delta(difference.delta), "bold"),
        interval(difference.ci95, signed=True),
        p_value(difference.p),
        difference.counted,
    ]


def _moves(difference: Difference) -> list[str]:
    return [f"{difference.cases_rose:,}", f"{difference.cases_fell:,}"] if difference.pairs else []


def _verdict(difference: Difference) -> StyledText:
    finding = difference.finding
    return StyledText(finding, {"better": "green", "worse": "red"}.get(finding, "dim"))


def fell_most(against: RunComparison) -> list[CaseChange]:
    """Each metric's largest falls in turn, since their scales differ. No case is named twice."""
    by_metric = (metric.fell for metric in against.metrics.values())
    return once_each(filter(None, chain.from_iterable(zip_longest(*by_metric))))


def once_each(changes: Iterable[CaseChange]) -> list[CaseChange]:
    """The first change of each case, which may have fallen on several metrics."""
    chosen: dict[str, CaseChange] = {}
    for change in changes:
        chosen.setdefault(change.id, change)
    return list(chosen.values())
