"""A page of a run's cases."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from evalq.web.pages.views.edition import Edition
from evalq.web.pages.views.paging import Paging
from evalq_core.analysis.case_changes import repeat_at_fault, repeats_at, repeats_with, score_of
from evalq_core.analysis.repeats import CaseScore
from evalq_core.cases.transcript import question_in
from evalq_core.store.database import Database
from evalq_core.store.queries.browsing import CaseQuery, ranked_cases
from evalq_core.store.queries.results import CaseResult
from evalq_core.store.schema.tables import Run

CASES_A_PAGE = 50
_ORDERS_KEPT = 32


@dataclass(frozen=True, slots=True)
class CaseRow:
    """A row of the case list: the worst repeat that the filter wants, and the slowest `latency`."""

    metric: str
    shown: CaseResult
    cells: dict[str, CaseScore]
    latency: float | None

    @property
    def question(self) -> str:
        case = self.shown.case
        return question_in(case.input, opening=case.input_varies) or case.goal or ""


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
        return [_row(repeats[position], query) for position in positions], paging

    def rank_of(self, run: Run, query: CaseQuery, position: int) -> int | None:
        """A case's place in the list as it is now, from 1."""
        order = self._order(Edition.of(run), query)
        return order.index(position) + 1 if position in order else None

    def _sort(self, edition: Edition, query: CaseQuery) -> Sequence[int]:
        return array("I", ranked_cases(self._database, edition.run, query))


def _row(repeats: list[CaseResult], query: CaseQuery) -> CaseRow:
    cells = {name: score_of(name, repeats) for name in repeats[0].scores}
    values = {name: cell.value for name, cell in cells.items() if cell.value is not None}
    metric = query.metric or min(values, key=values.__getitem__, default="")
    latencies = [r.answer.timing.latency for r in repeats if r.answer and r.answer.timing]
    wanted = repeats_with(query.status, query.metric, repeats) if query.status else []
    shown = repeat_at_fault(metric, wanted or repeats)
    return CaseRow(metric, shown, cells, max(latencies, default=None))
