"""A worker's one writer. It commits together whatever writes its tasks have handed it."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, cast

from evalq_core.errors import Unavailable
from evalq_core.store.queue.commit import Committer
from evalq_core.store.queue.writes import Denied, Result, Write

log = logging.getLogger(__name__)

# The least time between two commits: a little latency buys batches, and so much less CPU.
COMMIT_INTERVAL = 0.006
# When commits are slow the worker is busy, and larger batches are worth a longer rest.
_LONGEST_REST = 0.02
_RESERVATION_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_PRICED_A_COMMIT = 8

Price = Callable[[], Write[Any]]


class _PendingWrite:
    def __init__(self, write: Write[Any], price: Price | None) -> None:
        self.write = write
        self.price = price
        self.outcome: object = None
        self.done = threading.Lock()
        self.done.acquire()

    def resolve(self, outcome: object) -> None:
        self.outcome = outcome
        self.done.release()


class BatchWriter:
    """Commits writes in groups. While the database is away they wait here, so none is lost."""

    def __init__(self, committer: Committer, stopping: threading.Event) -> None:
        self._committer = committer
        self._stopping = stopping
        self._inbox: SimpleQueue[_PendingWrite | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="evalq-writer", daemon=True)
        self._thread.start()

    def submit(self, write: Write[Result], price: Price | None = None) -> Result:
        """Stores a write and gives its result. A reservation waits for room, or the worker's end.

        `price` makes the reservation anew while it waits, as replies teach what a call costs.
        """
        entry = _PendingWrite(write, price)
        self._inbox.put(entry)
        entry.done.acquire()
        if isinstance(entry.outcome, Exception):
            raise entry.outcome
        return cast(Result, entry.outcome)

    def close(self) -> None:
        """Stops the writer. Call it after the last task has ended."""
        self._inbox.put(None)
        self._thread.join()

    def _write(self) -> None:
        waiting: list[_PendingWrite] = []
        next_commit = 0.0
        while True:
            try:
                arrived = [self._inbox.get(timeout=_RESERVATION_POLL_SECONDS if waiting else None)]
            except Empty:
                arrived = []
            if (pause := next_commit - time.monotonic()) > 0:
                time.sleep(pause)
            began = time.monotonic()
            arrived += [self._inbox.get() for _ in range(self._inbox.qsize())]
            if batch := waiting + [entry for entry in arrived if entry]:
                _price_the_first(batch)
                waiting = self._commit(batch)
            ended = time.monotonic()
            next_commit = max(began + COMMIT_INTERVAL, ended + min(ended - began, _LONGEST_REST))
            if None in arrived:
                return

    def _commit(self, batch: list[_PendingWrite]) -> list[_PendingWrite]:
        """Stores the batch, and returns the reservations that must wait."""
        try:
            results = self._commit_when_possible([entry.write for entry in batch])
        except Exception as error:
            if len(batch) > 1:
                # A write that cannot be stored must not take the others with it.
                return [waiter for entry in batch for waiter in self._commit([entry])]
            batch[0].resolve(error)
            return []
        waiting = []
        for entry, result in zip(batch, results, strict=True):
            if result is Denied.NO_ROOM and not self._stopping.is_set():
                waiting.append(entry)
            else:
                entry.resolve(result)
        return waiting

    def _commit_when_possible(self, writes: list[Write[Any]]) -> list[Any]:
        again = False
        while True:
            try:
                return self._committer.commit(writes, again=again)
            except Unavailable as error:
                if not again:
                    log.warning("%s Results wait in memory until it is back.", error)
                again = True
                time.sleep(_RETRY_SECONDS)


def _price_the_first(batch: list[_PendingWrite]) -> None:
    """Reservations are granted in order, and pricing them all for each commit would be dear."""
    asking = ((entry, entry.price) for entry in batch if entry.price)
    for entry, price in islice(asking, _PRICED_A_COMMIT):
        entry.write = price()
