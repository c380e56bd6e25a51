"""Holds a worker's calls back from a server that would only queue them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evalq_workers.capacity import Capacity, Flight
from evalq_workers.rate_limit.limiter import RatePermit

_CHECK_SECONDS = 0.2


class Server:
    """The line of calls for one address, which all its models share."""

    def __init__(self, most: int) -> None:
        self.capacity = Capacity(most)
        self._lock = threading.Lock()
        self._line: deque[threading.Event] = deque()

    @contextmanager
    def call(self, permit: RatePermit, timeout: float, check: Callable[[], None]) -> Iterator[None]:
        """Waits for room, and times the call. `check` raises to give up the wait."""
        if self.capacity.phase == "open":
            yield
            return
        flight, cpu = self._wait(timeout, check), time.process_time()
        has_reply = False
        try:
            yield
            has_reply = permit.retry_at is None and not permit.was_rejected
        finally:
            with self._lock:
                now = time.monotonic()
                timed_out = permit.got_no_reply and now - flight.sent_at >= timeout
                if has_reply or timed_out:
                    self.capacity.land(flight, now, time.process_time() - cpu, timed_out=timed_out)
                else:
                    self.capacity.drop(flight)
                self._wake_the_first()

    def _wait(self, timeout: float, check: Callable[[], None]) -> Flight:
        woken = threading.Event()
        with self._lock:
            self._line.append(woken)
        try:
            while True:
                check()
                with self._lock:
                    woken.clear()
                    now = time.monotonic()
                    wait = self.capacity.wait(now) if self._line[0] is woken else None
                    if wait == 0:
                        return self.capacity.send(now, timeout)
                woken.wait(min(wait or _CHECK_SECONDS, _CHECK_SECONDS))
        finally:
            with self._lock:
                self._line.remove(woken)
                self._wake_the_first()

    def _wake_the_first(self) -> None:
        if self._line:
            self._line[0].set()


class Servers:
    """The servers that a worker has called, by address."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._known: dict[str, Server] = {}

    def at(self, address: str) -> Server:
        return self._known.get(address) or self._known.setdefault(address, Server(self._slots))
