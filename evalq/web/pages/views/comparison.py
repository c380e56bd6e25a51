"""Two runs, side by side."""

from dataclasses import dataclass

from evalq.web.pages.charts.axis import Axis
from evalq.web.pages.views.run import SLICES_SHOWN
from evalq_core.analysis.comparison import compare_runs
from evalq_core.analysis.comparison_result import Difference, RunComparison
from evalq_core.analysis.pareto import answer_cost
from evalq_core.record import RunRecord
from evalq_core.store.database import Database
from evalq_core.store.schema.tables import Run


@dataclass(frozen=True, slots=True)
class SliceChange:
    metric: str
    column: str
    label: str
    difference: Difference


@dataclass(frozen=True, slots=True)
class ComparisonView:
    """A comparison's page. `slices` are those that fell furthest, of `slice_count` in all."""

    before: RunRecord
    after: RunRecord
    found: RunComparison
    slices: list[SliceChange]
    slice_count: int

    @property
    def answer_costs(self) -> tuple[float | None, float | None]:
        return answer_cost(self.before), answer_cost(self.after)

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


def comparison_view(database: Database, before: Run, after: Run) -> ComparisonView:
    comparison = compare_runs(database, [before, after])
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
    return ComparisonView(earlier, later, found, slices[:SLICES_SHOWN], len(slices))


def _axis(differences: list[Difference]) -> Axis:
    return Axis.around_zero(
        bound for each in differences for bound in (each.delta or 0, *(each.ci95 or ()))
    )
