"""How much of a run may be in the broker at once: enough to fill every worker, and no more."""

from collections.abc import Sequence
from math import ceil

from evalq_core.store.queue.dispatch import DispatchLimit
from evalq_core.store.schema.tables import Run, StoredWorker
from evalq_scheduler.names import SHARED_QUEUE

SMALLEST_CHUNK = 32
LARGEST_CHUNK = 256
# A slow call holds up its chunk's callback, so several chunks' worth stay open for each thread.
BACKLOG = 6
_LIMITED_BACKLOG = 4


def queues_of(run: Run) -> list[str]:
    config = run.config
    generating = ["generate"] if config.target else []
    return list(dict.fromkeys([*generating, *(metric.queue for metric in config.metrics)]))


def workers_for(run: Run, workers: Sequence[StoredWorker], queue: str) -> list[StoredWorker]:
    return [
        worker
        for worker in workers
        if queue in worker.queues and run.owner == (worker.id if worker.embedded else None)
    ]


def slots_for(run: Run, workers: Sequence[StoredWorker]) -> int:
    """The most calls that the run's first queue can have in flight."""
    slots = sum(w.slots for queue in queues_of(run)[:1] for w in workers_for(run, workers, queue))
    return min(slots, run.concurrency or slots)


def limits_for(run: Run, workers: Sequence[StoredWorker]) -> dict[str, DispatchLimit]:
    return {queue: _limit(run, workers_for(run, workers, queue), queue) for queue in queues_of(run)}


def _limit(run: Run, workers: list[StoredWorker], queue: str) -> DispatchLimit:
    target = run.config.target
    limits = [run.concurrency if queue in ("generate", "judge") else None]
    limits += [target.concurrency if target and queue == "generate" else None]
    limit = min((limit for limit in limits if limit), default=None)
    if limit and limit < sum(worker.slots for worker in workers):
        # Tasks beyond the limit would only wait, on threads that other work could use.
        return DispatchLimit(
            min(max(limit, 4), LARGEST_CHUNK), _LIMITED_BACKLOG * ceil(limit / LARGEST_CHUNK)
        )
    threads = sum(worker.threads for worker in workers)
    size = (
        LARGEST_CHUNK if queue == SHARED_QUEUE else min(max(threads, SMALLEST_CHUNK), LARGEST_CHUNK)
    )
    return DispatchLimit(size, max(3, ceil(BACKLOG * threads / size)))
