"""A page of a run's cases."""

from dataclasses import dataclass
from statistics import fmean

from evalq.web.pages.views.paging import Paging
from evalq_core.analysis.case_changes import repeats_at, telling_repeat
from evalq_core.store.browsing import CaseQuery, browse_cases
from evalq_core.store.database import Database
from evalq_core.store.results import CaseResult
from evalq_core.store.tables import Run

CASES_A_PAGE = 50


@dataclass(frozen=True, slots=True)
class Cell:
    """One metric over a case's repeats. `errors` counts those that failed."""

    status: str
    value: float | None
    errors: int


@dataclass(frozen=True, slots=True)
class CaseRow:
    """`shown` is the repeat with the lowest score, and `latency` that of the slowest."""

    shown: CaseResult
    cells: dict[str, Cell]
    latency: float | None


def case_list(
    database: Database, run: Run, query: CaseQuery, page: int, size: int = CASES_A_PAGE
) -> tuple[list[CaseRow], Paging]:
    found = browse_cases(database, run, query, (page - 1) * size, size)
    if page > 1 and not found.positions:
        return case_list(database, run, query, 1, size)
    repeats = repeats_at(database, run, found.positions)
    rows = [_row(repeats[position], query.metric) for position in found.positions]
    return rows, Paging(page, size, found.total)


def _row(repeats: list[CaseResult], metric: str | None) -> CaseRow:
    cells = {name: _cell(name, repeats) for name in repeats[0].scores}
    values = {name: cell.value for name, cell in cells.items() if cell.value is not None}
    metric = metric or min(values, key=values.__getitem__, default="")
    latencies = [each.latency for each in repeats if each.latency is not None]
    return CaseRow(telling_repeat(metric, repeats, best=False), cells, max(latencies, default=None))


def _cell(metric: str, repeats: list[CaseResult]) -> Cell:
    scores = [repeat.scores[metric] for repeat in repeats]
    statuses = [score.status for score in scores]
    values = [score.value for score in scores if score.value is not None]
    status = min(statuses, key=("scored", "pending", "error", "skipped").index)
    return Cell(status, round(fmean(values), 12) if values else None, statuses.count("error"))
