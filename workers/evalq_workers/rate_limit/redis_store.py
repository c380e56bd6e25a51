"""Compare-and-set in Redis that never raises, and never keeps its caller waiting long."""

import logging
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from evalq_workers.rate_limit.pace import IDLE_SECONDS
from evalq_workers.rate_limit.replica import Swapped

if TYPE_CHECKING:
    from redis import Redis

log = logging.getLogger(__name__)

_PATIENCE = 0.15
_RETRY_SECONDS = 1.0

# A missing key is no conflict: after a flush, the first worker back restores what it knows.
_SWAP = """
local found = redis.call('GET', KEYS[1])
local time = redis.call('TIME')
if found and found ~= ARGV[1] then return {time[1], time[2], found} end
if ARGV[2] ~= '' then redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3]) end
return time
"""


class RedisStore:
    """One Redis key. One thread at a time may `swap`."""

    def __init__(self, client: "Redis", key: str) -> None:
        self._script = client.register_script(_SWAP)
        self._key = key
        self._retry_at = 0.0
        self._failing = False
        self._request: Future[Swapped | None] | None = None

    def swap(self, expected: bytes, value: bytes) -> Swapped | None:
        if time.monotonic() < self._retry_at or (self._request and not self._request.done()):
            return None
        # The client's timeouts are not ours to set, so a thread that can be left behind waits.
        request: Future[Swapped | None] = Future()
        self._request = request
        threading.Thread(
            target=lambda: request.set_result(self._ask(expected, value)), daemon=True
        ).start()
        try:
            return request.result(_PATIENCE)
        except TimeoutError:
            return None

    def _ask(self, expected: bytes, value: bytes) -> Swapped | None:
        try:
            seconds, microseconds, *found = self._script(
                [self._key], [expected, value, IDLE_SECONDS]
            )
        except Exception as error:  # A closed client raises more than RedisError.
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if not self._failing:
                log.warning("Pacing calls without Redis for now (%s)", type(error).__name__)
            self._failing = True
            return None
        self._failing = False
        return Swapped(found[0] if found else None, int(seconds) + int(microseconds) / 1e6)
