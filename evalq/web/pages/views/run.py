"""A run's figures."""

from dataclasses import dataclass

from evalq_core.analysis.records import record_of, records_of
from evalq_core.record import MetricSummary, RunRecord
from evalq_core.store.database import Database
from evalq_core.store.queries.browsing import commonest_errors, score_histogram
from evalq_core.store.schema.tables import ANSWER, Run

SLICES_SHOWN = 30


@dataclass(frozen=True, slots=True)
class SliceTable:
    """The values of one column that score lowest, of `total` in all."""

    column: str
    rows: list[tuple[str, dict[str, MetricSummary]]]
    total: int


@dataclass(frozen=True, slots=True)
class RunView:
    record: RunRecord
    histograms: dict[str, list[int]]
    slices: list[SliceTable]
    errors: list[tuple[str, str, int]]

    @property
    def is_live(self) -> bool:
        return self.record.status in ("queued", "running")


def progress_view(database: Database, run: Run) -> RunView:
    """A run's progress. It reads no scores, so that it can be asked for every second."""
    return RunView(records_of(database, [run])[0], {}, [], _errors(database, run))


def run_view(database: Database, run: Run) -> RunView:
    record = record_of(database, run)
    return RunView(
        record,
        histograms={name: score_histogram(database, run, name) for name in record.scores},
        slices=[
            SliceTable(column, sorted(values.items(), key=_lowest)[:SLICES_SHOWN], len(values))
            for column, values in record.slices.items()
        ],
        errors=_errors(database, run),
    )


def _errors(database: Database, run: Run) -> list[tuple[str, str, int]]:
    found = commonest_errors(database, run) if run.tasks_failed else []
    return [("target" if step == ANSWER else step, why, count) for step, why, count in found]


def _lowest(row: tuple[str, dict[str, MetricSummary]]) -> float:
    return min((each.mean for each in row[1].values() if each.mean is not None), default=2)
