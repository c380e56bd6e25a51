"""A worker's proof of life: a heartbeat in the database, and a file lock for its own machine."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from evalq_core.errors import Unavailable, is_outage
from evalq_core.store.database import Database
from evalq_core.store.queue.workers import beat, retire
from evalq_core.store.schema.tables import StoredWorker
from evalq_scheduler.producer import LASTING_SECONDS

log = logging.getLogger(__name__)

_BEATS_A_LEASE = 10
# The worker doubts its lease before anyone else may end it.
_TRUSTED_SHARE = 0.75


class Heartbeat:
    """`lasting_fault` is why the database keeps failing the beats, short of an outage."""

    def __init__(
        self,
        database: Database,
        *,
        embedded: bool,
        queues: Sequence[str],
        slots: int,
        threads: int,
        lease: float,
    ) -> None:
        token = secrets.token_hex(3)
        self.worker = StoredWorker(
            id=f"{socket.gethostname()}-{os.getpid()}-{token}",
            host=socket.gethostname(),
            version=version("evalq"),
            lock_path=str(database.lock_folder / f"evalq-worker-{os.getpid()}-{token}.lock"),
            embedded=embedded,
            queues=list(queues),
            slots=slots,
            threads=threads,
            lease=lease,
        )
        self._database = database
        self._lock = FileLock(self.worker.lock_path, thread_local=False)
        self._lock.acquire()
        self._trusted_until = 0.0
        self._term_began = 0.0
        self.lasting_fault: Exception | None = None
        self._beat()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="evalq-beat", daemon=True)
        self._thread.start()

    def has_held_since(self, moment: float) -> bool:
        """Whether the lease has been unbroken since then, by `time.monotonic`.

        If not, a task claimed at that moment may be another worker's by now.
        """
        return time.monotonic() < self._trusted_until and self._term_began <= moment

    @property
    def can_judge_others(self) -> bool:
        """Whether others have had a lease's time to beat since the last database outage."""
        return self.has_held_since(time.monotonic() - self.worker.lease)

    def leave(self) -> None:
        self._leaving.set()
        self._thread.join()
        self._lock.release()
        # If the worker's row stays, so must the free lock, which shows that it has ended.
        with suppress(Unavailable):
            retire(self._database, self.worker.id)
            Path(self.worker.lock_path).unlink(missing_ok=True)

    def _keep_beating(self) -> None:
        failing_since: float | None = None
        while not self._leaving.wait(self.worker.lease / _BEATS_A_LEASE):
            try:
                self._beat()
                failing_since = self.lasting_fault = None
                # Here, because every other thread may be waiting for that very lock.
                if self._database.end_silent_blockers():
                    log.warning("Took a database lock back from a process that had fallen silent.")
            except Exception as error:
                log.debug("No heartbeat: %s", error)
                failing_since = None if is_outage(error) else failing_since or time.monotonic()
                if failing_since and time.monotonic() - failing_since > LASTING_SECONDS:
                    self.lasting_fault = error

    def _beat(self) -> None:
        sent = time.monotonic()
        beat(self._database, self.worker)
        if time.monotonic() >= self._trusted_until:
            self._term_began = time.monotonic()
        self._trusted_until = sent + self.worker.lease * _TRUSTED_SHARE
