"""A worker's one writer. Tasks hand it slips, and it commits whatever has gathered together."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import islice
from queue import Empty, SimpleQueue

from evalq_core.errors import Unavailable
from evalq_core.store.queue.commit import Committer
from evalq_core.store.queue.writes import Receipt, ReservationRequest, Slip

log = logging.getLogger(__name__)

# The least time between two commits: a little latency buys batches, and so much less CPU.
COMMIT_INTERVAL = 0.006
# When commits are slow the worker is busy, and larger batches are worth a longer rest.
_LONGEST_REST = 0.02
_HOLD_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_PRICED_A_COMMIT = 8

Price = Callable[[], ReservationRequest | None]


class _Entry:
    def __init__(self, slip: Slip, price: Price | None) -> None:
        self.slip = slip
        self.price = price
        self.outcome: Receipt | Exception | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def resolve(self, outcome: Receipt | Exception) -> None:
        self.outcome = outcome
        self.done.release()


class BatchWriter:
    """While the database is away, slips wait here, so a paid reply is written when it returns."""

    def __init__(self, committer: Committer, stopping: threading.Event) -> None:
        self._committer = committer
        self._stopping = stopping
        self._inbox: SimpleQueue[_Entry | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="evalq-writer", daemon=True)
        self._thread.start()

    def submit(self, slip: Slip, price: Price | None = None) -> Receipt:
        """Returns once the slip is stored and its hold, if any, is granted or never will be.

        `price` gives the slip its hold anew while it waits, as replies teach what a call costs.
        """
        entry = _Entry(slip, price)
        self._inbox.put(entry)
        entry.done.acquire()
        if isinstance(entry.outcome, Receipt):
            return entry.outcome
        raise entry.outcome or AssertionError

    def close(self) -> None:
        """Call it after the last task has ended."""
        self._inbox.put(None)
        self._thread.join()

    def _write(self) -> None:
        waiting: list[_Entry] = []
        next_commit = 0.0
        while True:
            try:
                arrived = [self._inbox.get(timeout=_HOLD_POLL_SECONDS if waiting else None)]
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

    def _commit(self, batch: list[_Entry]) -> list[_Entry]:
        """Returns the entries whose holds must wait."""
        try:
            receipts = self._commit_when_possible([entry.slip for entry in batch])
        except Exception as error:
            if len(batch) > 1:
                # A slip that cannot be stored must not take the others with it.
                return [waiter for entry in batch for waiter in self._commit([entry])]
            batch[0].resolve(error)
            return []
        waiting = []
        for entry, receipt in zip(batch, receipts, strict=True):
            if receipt.waiting and receipt.active and not self._stopping.is_set():
                waiting.append(entry)
            else:
                entry.resolve(receipt)
        return waiting

    def _commit_when_possible(self, slips: list[Slip]) -> list[Receipt]:
        again = False
        while True:
            try:
                return self._committer.commit(slips, again=again)
            except Unavailable as error:
                if not again:
                    log.warning("%s Results wait in memory until it is back.", error)
                again = True
                time.sleep(_RETRY_SECONDS)


def _price_the_first(batch: list[_Entry]) -> None:
    """Holds are granted in order, and pricing the whole line for each commit would be dear."""
    asking = ((entry.slip, entry.price) for entry in batch if entry.price)
    for slip, price in islice(asking, _PRICED_A_COMMIT):
        slip.hold = price()
