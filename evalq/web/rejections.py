"""Logs rejected hooks. Anyone can send one, so a line quotes nothing, and lines are rationed."""

import logging
import threading
import time

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60.0


class Rejections:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[float, int]] = {}
        self._lock = threading.Lock()

    def note(self, sender: str, why: str) -> None:
        """Logs a rejection, at most once a minute for each pair of texts, which must be fixed."""
        now = time.monotonic()
        with self._lock:
            logged_at, unlogged = self._seen.get((sender, why), (float("-inf"), 0))
            if now - logged_at < _QUIET_SECONDS:
                self._seen[sender, why] = logged_at, unlogged + 1
                return
            self._seen[sender, why] = now, 0
        others = f" So were {unlogged:,} more since the last such line." if unlogged else ""
        log.warning("A %s hook was rejected: %s%s", sender, why, others)
