"""Two runs, side by side."""

from dataclasses import dataclass

from evalq.web.pages.charts.axis import Axis
from evalq.web.pages.views.run import SLICES_SHOWN
from evalq_core.analysis.comparison import compare_runs
from evalq_core.analysis.comparison_result import Difference, RunComparison
from evalq_core.analysis.pareto import cost_per_1000_answers
from evalq_core.record import RunRecord
from evalq_core.store.database import Database
from evalq_core.store.queries.results import count_answers
from evalq_core.store.schema.tables import Run


@dataclass(frozen=True, slots=True)
class SliceChange:
    metric: str
    column: str
    label: str
    difference: Difference


@dataclass(frozen=True, slots=True)
class ComparisonView:
    """A comparison's page. `slices` are those that fell furthest, of `slice_count` in all.

    `answers` counts each run's, since totals over different numbers of them do not compare.
    """

    before: RunRecord
    after: RunRecord
    found: RunComparison
    slices: list[SliceChange]
    slice_count: int
    answers: tuple[int, int]

    @property
    def costs_per_1000(self) -> list[float | None]:
        return list(map(cost_per_1000_answers, (self.before, self.after), self.answers))

    @property
    def is_unpaired(self) -> bool:
        return any(each.cases_after is not None for each in self.found.metrics.values())

    @property
    def axis(self) -> Axis:
        return _axis(list(self.found.metrics.values()))

    @property
    def slice_axis(self) -> Axis:
        return _axis([each.difference for each in self.slices])

    @property
    def paired_metrics(self) -> list[str]:
        """The metrics that could be compared, with the one that fell furthest first."""
        deltas = {
            name: each.delta or 0
            for name, each in self.found.metrics.items()
            if each.pairs or each.lost
        }
        return sorted(deltas, key=deltas.__getitem__)


def comparison_view(
    database: Database, before: Run, after: Run, unpaired: bool = False
) -> ComparisonView:
    comparison = compare_runs(database, [before, after], unpaired=unpaired)
    (found,) = comparison.comparisons
    slices = [
        SliceChange(metric, column, label, difference)
        for metric, compared in found.metrics.items()
        for column, by_label in compared.slices.items()
        for label, difference in by_label.items()
        if difference.size
    ]
    slices.sort(key=lambda each: each.difference.delta or 0)
    earlier, later = comparison.runs
    answers = count_answers(database, before), count_answers(database, after)
    return ComparisonView(earlier, later, found, slices[:SLICES_SHOWN], len(slices), answers)


def _axis(differences: list[Difference]) -> Axis:
    return Axis.around_zero(
        bound for each in differences for bound in (each.delta or 0, *(each.ci95 or ()))
    )
