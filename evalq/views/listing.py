"""Runs, one to a line."""

from collections.abc import Collection, Sequence
from string import hexdigits

from evalq.reports.wording import MISSING, SHORT_ID, money, score, seconds, total_cost
from evalq.views.labels import target_of
from evalq.views.page import Page
from evalq.views.table import Row
from evalq.views.text import StyledText
from evalq_core.analysis.pareto import answer_cost
from evalq_core.record import RunRecord

_UNSOUND = "! unfinished, or too many errors to trust: see `evalq show`"
_UNMETERED = "+ and what the target spent, for which it reported no usage"
_BASELINE = "b pinned as a baseline"
_SHORT_COMMIT = 7
_UNBEATEN = "* unbeaten on scores, p95 latency and the answers' cost taken together"


def listing_page(records: Sequence[RunRecord], baselines: Collection[str] = ()) -> Page:
    page = Page()
    if not records:
        page.text("No runs yet. Start one with `evalq run FILE`.")
    by_benchmark: dict[str, list[RunRecord]] = {}
    for record in records:
        by_benchmark.setdefault(record.benchmark, []).append(record)
    for at, (benchmark, runs) in enumerate(by_benchmark.items()):
        if at:
            page.gap()
        page.text(benchmark, "bold")
        metrics = _metrics(runs)
        # A column with no title and no content takes no room.
        commit = "commit" * any(run.commit for run in runs)
        place = "env" * any(run.environment for run in runs)
        header = ["", "", "run", "date (UTC)", commit, place, "target", "cases", *metrics, "cost"]
        rows = [row for run in runs for row in _listed(run, metrics, run.id in baselines)]
        page.table(rows, "<<<<<==>" + ">" * len(metrics) + ">", header)
    if any(record.id in baselines for record in records):
        page.text(_BASELINE, "dim")
    _explain_totals(page, records)
    return page


def add_standings(
    page: Page, records: Sequence[RunRecord], unbeaten: Collection[str], *, means: bool = True
) -> None:
    """Quality, latency and cost, side by side. Recorded answers may have only the first."""
    metrics = _metrics(records) if means else []
    has_burdens = any(run.target or run.latency or answer_cost(run) for run in records)
    unbeaten = unbeaten if has_burdens else ()
    rows: list[Row] = [
        [
            StyledText("*", "green") if record.id in unbeaten else _mark(record),
            record.id[:SHORT_ID],
            target_of(record),
            *_means(record, metrics),
            *(_speed_and_cost(record) if has_burdens else []),
            total_cost(record.cost),
        ]
        for record in records
    ]
    figures = [*metrics, *(["p95", "answers"] if has_burdens else []), "cost"]
    page.table(rows, "<<=" + ">" * len(figures), ["", "run", "target", *figures])
    if unbeaten:
        page.text(_UNBEATEN, "dim")
    if not all(record.trustworthy for record in records):
        page.text(_UNSOUND, "dim")
    _explain_totals(page, records)


def _explain_totals(page: Page, records: Sequence[RunRecord]) -> None:
    if any(total_cost(record.cost).endswith("+") for record in records):
        page.text(_UNMETERED, "dim")


def _listed(record: RunRecord, metrics: list[str], is_baseline: bool) -> list[Row]:
    row: Row = [
        _mark(record),
        StyledText("b" * is_baseline, "cyan"),
        record.id[:SHORT_ID],
        f"{record.date:%m-%d %H:%M}",
        _commit(record.commit or ""),
        record.environment or "",
        target_of(record),
        f"{record.cases:,}",
        *_means(record, metrics),
        total_cost(record.cost),
    ]
    if record.trustworthy:
        stop = record.stopped_early
        return [row, f"stopped early: the figures rest on {stop.after:,} cases"] if stop else [row]
    if record.status == "complete":
        return [row, " ".join(record.problems)]
    progress = record.progress
    return [row, f"{record.status}, {progress.done:,} of {progress.total:,} tasks done"]


def _commit(commit: str) -> str:
    """Only a hash has a short form."""
    return commit[:_SHORT_COMMIT] if set(commit) <= set(hexdigits) else commit


def _metrics(records: Sequence[RunRecord]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.scores))


def _means(record: RunRecord, metrics: list[str]) -> list[str]:
    return [score(record.scores[name].mean) if name in record.scores else "" for name in metrics]


def _mark(record: RunRecord) -> StyledText:
    return StyledText("" if record.trustworthy else "!", "red")


def _speed_and_cost(record: RunRecord) -> list[str]:
    cost = money(record.cost.answers) if record.target or answer_cost(record) else MISSING
    return [seconds(record.latency.p95 if record.latency else None), cost]
