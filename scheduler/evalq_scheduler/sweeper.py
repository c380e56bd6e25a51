"""Keeps runs moving when workers die, messages are lost or callbacks never come."""

import logging
from collections.abc import Sequence

from evalq_core.errors import NotFound
from evalq_core.store.queue import recovery
from evalq_core.store.queue.workers import live_workers
from evalq_core.store.schema.tables import Run
from evalq_scheduler.dispatch_limits import queues_of
from evalq_scheduler.names import priority_of
from evalq_scheduler.producer import Producer

log = logging.getLogger(__name__)

# Longer than it takes to publish a chunk, and for a delivered task to claim its row.
LOST_AFTER_SECONDS = 5.0


class Sweeper:
    """A worker's periodic recovery. Repeats are harmless, as a duplicate claims nothing."""

    def __init__(self, producer: Producer, interval: float) -> None:
        self._producer = producer
        self._database = producer.database
        self._interval = interval

    def sweep(self, runs: Sequence[Run], *, trust_heartbeats: bool) -> None:
        """Recovers runs. `trust_heartbeats` is false for one lease after a start or an outage."""
        for run in runs:
            try:
                if recovery.take_sweep(self._database, run.id, self._interval * 0.8):
                    self._free_leases(run, trust_heartbeats)
                    self._requeue_lost(run)
                    self._producer.advance(run.id)
            except NotFound:
                continue
            except ValueError:
                log.warning("The run needs a later release of evalq.", extra={"run": run.id})

    def _free_leases(self, run: Run, trust_heartbeats: bool) -> None:
        holders = recovery.holders(self._database, run.id) - {self._producer.owner}
        if not holders:
            return
        alive = live_workers(self._database, trust_heartbeats=trust_heartbeats)
        if dead := holders - {worker.id for worker in alive}:
            freed = recovery.free_leases(self._database, run.id, dead)
            log.warning("Took %d tasks back from %s.", freed, sorted(dead), extra={"run": run.id})

    def _requeue_lost(self, run: Run) -> None:
        """A queue is first in, first out. So a task queued well before the message that is now
        first in line is not waiting in a backlog: its message is gone. So is that of a task older
        than all its run's open chords, which shows at once that the broker was emptied.
        """
        now = self._database.now()
        broker, priority = self._producer.app.broker, priority_of(run.tasks_total)
        oldest_chord = broker.oldest_chord_at(run.id) or now - LOST_AFTER_SECONDS
        heads = {queue: broker.oldest_queued_at(queue, priority) or now for queue in queues_of(run)}
        queued_before = {
            queue: max(min(head, now) - LOST_AFTER_SECONDS, oldest_chord)
            for queue, head in heads.items()
        }
        if lost := recovery.requeue_lost(self._database, run.id, queued_before):
            log.info("Sending %d tasks again.", lost, extra={"run": run.id})
