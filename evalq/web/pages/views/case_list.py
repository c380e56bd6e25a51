"""A page of a run's cases."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

from evalq.web.pages.views.edition import Edition
from evalq.web.pages.views.paging import Paging
from evalq_core.analysis.case_changes import repeats_at, telling_repeat
from evalq_core.store.database import Database
from evalq_core.store.queries.browsing import CaseQuery, ranked_cases
from evalq_core.store.queries.results import CaseResult
from evalq_core.store.schema.tables import Run

CASES_A_PAGE = 50
_ORDERS_KEPT = 32


@dataclass(frozen=True, slots=True)
class Cell:
    """One metric over a case's repeats. `errors` counts those that failed."""

    status: str
    value: float | None
    errors: int


@dataclass(frozen=True, slots=True)
class CaseRow:
    """A row of the case list: the lowest-scoring repeat (`shown`), and the slowest `latency`."""

    metric: str
    shown: CaseResult
    cells: dict[str, Cell]
    latency: float | None


class CaseLists:
    """A cache of the latest case orders, so that turning a page sorts nothing."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._order = lru_cache(maxsize=_ORDERS_KEPT)(self._sort)

    def page(
        self, run: Run, query: CaseQuery, page: int, size: int = CASES_A_PAGE
    ) -> tuple[list[CaseRow], Paging]:
        order = self._order(Edition.of(run), query)
        paging = Paging.nearest(page, size, len(order))
        positions = order[paging.offset : paging.end]
        repeats = repeats_at(self._database, run, positions)
        return [_row(repeats[position], query.metric) for position in positions], paging

    def _sort(self, edition: Edition, query: CaseQuery) -> Sequence[int]:
        return array("I", ranked_cases(self._database, edition.run, query))


def _row(repeats: list[CaseResult], metric: str | None) -> CaseRow:
    cells = {name: _cell(name, repeats) for name in repeats[0].scores}
    values = {name: cell.value for name, cell in cells.items() if cell.value is not None}
    metric = metric or min(values, key=values.__getitem__, default="")
    latencies = [each.latency for each in repeats if each.latency is not None]
    shown = telling_repeat(metric, repeats, best=False)
    return CaseRow(metric, shown, cells, max(latencies, default=None))


def _cell(metric: str, repeats: list[CaseResult]) -> Cell:
    scores = [repeat.scores[metric] for repeat in repeats]
    statuses = [score.status for score in scores]
    values = [score.value for score in scores if score.value is not None]
    status = min(statuses, key=("scored", "pending", "error", "skipped").index)
    return Cell(status, round(fmean(values), 12) if values else None, statuses.count("error"))
