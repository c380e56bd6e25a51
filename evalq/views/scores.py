"""Means, each with its interval and its counts."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from evalq.reports.wording import SHORT_ID, interval, score
from evalq.views.labels import margin, target_of, title_of
from evalq.views.page import Page
from evalq.views.table import Row
from evalq.views.text import StyledText
from evalq_core.record import MetricSummary, RunRecord

_TITLES = ("mean", "95% interval", "scored", "skipped", "errors")
# A gap and a header.
_TABLE_LINES = 2


def add_scores(page: Page, record: RunRecord) -> None:
    rows: list[Row] = []
    for name, summary in record.scores.items():
        rows.append([name, *_figures(summary)])
        if remarks := "; ".join(_remarks(summary, record)):
            rows.append(remarks)
        if summary.is_pass_or_fail:
            rows.append("; ".join(_pass_rates(summary)))
        if corrected := record.corrected.get(name):
            rows.append(
                f"corrected by {corrected.labels:,} random labels: "
                f"{score(corrected.mean)} {interval(corrected.ci95)}"
            )
    page.table(rows, "=><>>>", ["metric", *_TITLES])


def add_scores_of_each(page: Page, records: Sequence[RunRecord]) -> None:
    """Adds several runs' scores, by metric. Runs go by their targets, if those differ."""
    labels = [target_of(record) for record in records]
    if len(set(labels)) < len(labels):
        labels = [record.id[:SHORT_ID] for record in records]
    rows: list[Row] = []
    for name in dict.fromkeys(name for record in records for name in record.scores):
        scored = [pair for pair in zip(labels, records, strict=True) if name in pair[1].scores]
        for at, (label, record) in enumerate(scored):
            rows.append(["" if at else name, label, *_figures(record.scores[name])])
            if remarks := "; ".join(_gaps(record.scores[name], record)):
                rows.append(remarks)
    page.table(rows, "<=><>>>", ["metric", "run", *_TITLES])


def add_slices_in_brief(page: Page, record: RunRecord, room: int) -> None:
    """Adds the slices in at most `room` lines, or one line that says where to find them."""
    slices = {column: by_value for column, by_value in record.slices.items() if by_value}
    all_fit = sum(_TABLE_LINES + len(by_value) for by_value in slices.values()) <= room
    left = room if all_fit else room - 1
    hidden: list[str] = []
    for column, by_value in slices.items():
        rows: list[Row] = [
            [value, *(_mean_and_count(scores, name) for name in record.scores)]
            for value, scores in islice(by_value.items(), max(left - _TABLE_LINES, 0))
        ]
        if rows:
            page.gap()
            page.table(rows, "=" + ">" * len(record.scores), [column, *record.scores])
            left -= _TABLE_LINES + len(rows)
        if len(rows) < len(by_value):
            hidden += ["--slice", column]
    if hidden:
        page.verbatim(shlex.join(["evalq", "show", record.id, *hidden]), "cyan", margin("More"))


def slices_page(record: RunRecord) -> Page:
    page = Page()
    page.text(f"{title_of(record)}, run {record.id}", "bold")
    for column, by_value in record.slices.items():
        rows = [
            [value if first == 0 else "", name, *_figures(summary)]
            for value, scores in by_value.items()
            for first, (name, summary) in enumerate(scores.items())
        ]
        page.gap()
        page.table(rows, "=<><>>>", [column, "metric", *_TITLES])
    for problem in record.problems:
        page.text(problem, "red")
    return page


def _figures(summary: MetricSummary) -> list[str | StyledText]:
    return [
        StyledText(score(summary.mean), "bold"),
        interval(summary.ci95),
        f"{summary.scored:,}",
        f"{summary.skipped:,}",
        StyledText(f"{summary.errors:,}", "red" if summary.errors else None),
    ]


def _remarks(summary: MetricSummary, record: RunRecord) -> Iterator[str]:
    if summary.parts:
        yield ", ".join(f"{name} {score(part.mean)}" for name, part in summary.parts.items())
    yield from _gaps(summary, record)


def _pass_rates(summary: MetricSummary) -> Iterator[str]:
    """pass^k and pass@k for the largest k that is known. The JSON has every k."""
    known = [k for k, rate in summary.pass_all.items() if rate.scored]
    for sign, rates in (("^", summary.pass_all), ("@", summary.pass_any)):
        rate = rates[known[-1]]
        part = f" (n={rate.scored:,})" if rate.scored < summary.scored else ""
        yield f"pass{sign}{known[-1]} {score(rate.mean)} {interval(rate.ci95)}{part}"


def _gaps(summary: MetricSummary, record: RunRecord) -> Iterator[str]:
    if summary.unsampled:
        yield f"judged on a sample of {record.cases - summary.unsampled:,} of {record.cases:,}"
    if summary.failed_repeats:
        yield f"{summary.failed_repeats:,} of the scored cases' repeats failed"


def _mean_and_count(scores: Mapping[str, MetricSummary], name: str) -> str:
    summary = scores.get(name, MetricSummary())
    return f"{score(summary.mean)} (n={summary.scored:,})"
