"""How a benchmark stands in each of its environments."""

from collections.abc import Callable
from dataclasses import dataclass

from evalq_core.analysis.gate.group import worst_of
from evalq_core.analysis.gate.result import GateResult
from evalq_core.analysis.records import records_of
from evalq_core.record import RunRecord
from evalq_core.store.baselines import baseline_for
from evalq_core.store.database import Database
from evalq_core.store.queries.overview import latest_by_environment
from evalq_core.store.runs import Run, list_runs

# Each one may need a gate worked out, and there can be one for every pull request.
_ENVIRONMENTS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Standing:
    """Where a benchmark stands: `gate` is the worst among its newest group's targets."""

    newest: RunRecord
    gate: GateResult | None
    is_baseline: bool


def standings(
    database: Database, benchmark: str, gate: Callable[[Run], GateResult]
) -> tuple[list[Standing], int]:
    """The standings of the environments that ran last, and the number of the others."""
    newest = latest_by_environment(database, benchmark)
    complete = latest_by_environment(database, benchmark, "complete")

    def standing_in(place: str, record: RunRecord) -> Standing:
        if place not in complete:
            return Standing(record, None, False)
        group = list_runs(database, group=complete[place].group_id, status="complete")
        gates = [gate(run) for run in group if run.benchmark == benchmark]
        # The baseline may be one of the group.
        worst = worst_of([each for each in gates if not had_nothing_to_test(each)] or gates)
        baseline = baseline_for(database, complete[place])
        return Standing(record, worst, baseline is not None and baseline.id == worst.run.id)

    shown = sorted(list(newest)[:_ENVIRONMENTS_SHOWN])
    records = records_of(database, [newest[place] for place in shown])
    return list(map(standing_in, shown, records)), len(newest) - len(shown)


def had_nothing_to_test(gate: GateResult) -> bool:
    """Whether it is incomplete only for want of a baseline or an absolute rule."""
    return [(check.rule, check.metric) for check in gate.checks] == [("tested", None)]
