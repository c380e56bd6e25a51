"""How a run, or the runs that were started together, are getting on."""

from collections.abc import Sequence
from dataclasses import dataclass

from evalq_core.analysis.records import records_of
from evalq_core.record import Progress, RunRecord
from evalq_core.store.database import Database
from evalq_core.store.queue.recovery import holders
from evalq_core.store.queue.waiting import waiting_for
from evalq_core.store.queue.workers import live_workers
from evalq_core.store.runs import get_run
from evalq_core.store.schema.tables import ACTIVE, Run


@dataclass(frozen=True, slots=True)
class Activity:
    """Runs and their joint progress. `is_settling` while a stopped one has calls in flight."""

    records: list[RunRecord]
    waiting: str | None
    is_settling: bool

    @property
    def under_way(self) -> list[RunRecord]:
        return [record for record in self.records if record.status in ACTIVE]

    @property
    def is_live(self) -> bool:
        return self.is_settling or bool(self.under_way)

    @property
    def progress(self) -> Progress:
        parts = [record.progress for record in self.records]
        known = [part.spent for part in parts if part.spent is not None]
        return Progress(
            done=sum(part.done for part in parts),
            total=sum(part.total for part in parts),
            errors=sum(part.errors for part in parts),
            spent=sum(known) if len(known) == len(parts) else None,
        )


def activity_of(database: Database, runs: Sequence[Run]) -> Activity:
    stopped = [run for run in runs if run.status in ("paused", "cancelled")]
    holding = {worker for run in stopped for worker in holders(database, run.id)}
    is_settling = bool(holding) and any(each.id in holding for each in live_workers(database))
    # Read after the calls were seen to have ended, so that the spend includes them.
    runs = [get_run(database, run.id) if run in stopped else run for run in runs]
    waiting = waiting_for(database, [run for run in runs if run.is_active])
    return Activity(records_of(database, runs), waiting, is_settling)
