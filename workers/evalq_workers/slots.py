"""A worker's call slots: `--concurrency`, the provider calls that it has in flight."""

import threading
from collections import deque
from collections.abc import Callable

_CHECK_SECONDS = 0.2


class Slots:
    """A first-come, first-served semaphore, in which a small run's calls go ahead."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.Lock()
        self._urgent: deque[threading.Lock] = deque()
        self._others: deque[threading.Lock] = deque()

    def acquire(self, urgent: bool, check: Callable[[], None]) -> None:
        """Waits for a slot. `check` is called meanwhile, and raises to give up."""
        line = self._urgent if urgent else self._others
        with self._lock:
            if self._free:
                self._free -= 1
                return
            handed_over = threading.Lock()
            handed_over.acquire()
            line.append(handed_over)
        try:
            while not handed_over.acquire(timeout=_CHECK_SECONDS):
                check()
        except BaseException:
            with self._lock:
                if handed_over in line:
                    line.remove(handed_over)
                    raise
            self.release()
            raise

    def release(self) -> None:
        with self._lock:
            if line := self._urgent or self._others:
                line.popleft().release()
            else:
                self._free += 1
