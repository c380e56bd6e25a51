"""How much of a run may be in the broker at once: enough to fill every worker, and no more."""

from collections.abc import Sequence
from math import ceil

from evalq_core.store.dispatch import Quota
from evalq_core.store.tables import Run, Worker
from evalq_scheduler.names import SHARED_LANE

SMALLEST_WINDOW = 32
LARGEST_WINDOW = 256
# A slow call holds up its window's callback, so several windows' worth stay open for each thread.
BACKLOG = 6
_LIMITED_BACKLOG = 4


def lanes_of(run: Run) -> list[str]:
    protocol = run.protocol
    generating = ["generate"] if protocol.target else []
    return list(dict.fromkeys([*generating, *(metric.lane for metric in protocol.metrics)]))


def workers_for(run: Run, workers: Sequence[Worker], lane: str) -> list[Worker]:
    return [
        worker
        for worker in workers
        if lane in worker.lanes and run.owner == (worker.id if worker.embedded else None)
    ]


def quotas_for(run: Run, workers: Sequence[Worker]) -> dict[str, Quota]:
    return {lane: _quota(run, workers_for(run, workers, lane), lane) for lane in lanes_of(run)}


def _quota(run: Run, workers: list[Worker], lane: str) -> Quota:
    target = run.protocol.target
    limits = [run.concurrency if lane in ("generate", "judge") else None]
    limits += [target.concurrency if target and lane == "generate" else None]
    limit = min((limit for limit in limits if limit), default=None)
    if limit and limit < sum(worker.slots for worker in workers):
        # Tasks beyond the limit would only wait, on threads that other work could use.
        return Quota(
            min(max(limit, 4), LARGEST_WINDOW), _LIMITED_BACKLOG * ceil(limit / LARGEST_WINDOW)
        )
    threads = sum(worker.threads for worker in workers)
    size = (
        LARGEST_WINDOW
        if lane == SHARED_LANE
        else min(max(threads, SMALLEST_WINDOW), LARGEST_WINDOW)
    )
    return Quota(size, max(3, ceil(BACKLOG * threads / size)))
