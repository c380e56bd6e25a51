"""Finds out when no worker of a cluster has the code for a step."""

import threading
import time

from evalq_core.store.archive import queues_by_step
from evalq_core.store.database import Database
from evalq_core.store.queue.workers import live_workers
from evalq_core.store.schema.tables import Run, StoredWorker
from evalq_scheduler.dispatch_limits import workers_for

# Time for a worker with the right code to start, as in a rolling deploy.
PATIENCE_SECONDS = 30.0
_CHECK_SECONDS = 1.0
_MOST_REMEMBERED = 200


class MissingCode:
    """The steps that one worker cannot load. Its heartbeat tells the others."""

    def __init__(self, database: Database, worker: StoredWorker) -> None:
        self._database = database
        self._worker = worker
        self._next_check: dict[str, float] = {}
        self._lock = threading.Lock()

    def on_every_worker(self, run: Run, step: str) -> bool:
        """Records that this worker lacks the step, and says whether all the others do too."""
        key, now = f"{run.id}/{run.resumes}/{step}", time.monotonic()
        with self._lock:
            if key not in self._next_check:
                recent = list(self._next_check.items())[-_MOST_REMEMBERED:]
                self._next_check = dict(recent) | {key: now + PATIENCE_SECONDS}
                self._worker.lacks = list(self._next_check)
            if now < self._next_check[key]:
                return False
            self._next_check[key] = now + _CHECK_SECONDS
        queue = queues_by_step(run.config)[step]
        workers = workers_for(run, live_workers(self._database), queue)
        return all(each.id == self._worker.id or key in (each.lacks or ()) for each in workers)
