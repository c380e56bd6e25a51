"""The worker that a command runs inside its own process when there is no broker."""

import threading

from evalq_core.store.database import Database
from evalq_scheduler.memory_broker import MemoryBroker
from evalq_workers.worker import Worker


class EmbeddedWorker(Worker):
    def __init__(self, database: Database, *, concurrency: int, lease: float) -> None:
        self._broker = MemoryBroker()
        super().__init__(database, self._broker, concurrency=concurrency, lease=lease)
        self._thread = threading.Thread(target=self.run, name="evalq-worker", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Starts no more calls, and waits until those in flight are stored."""
        self.stopping.set()
        self._broker.close()
        self._thread.join()
