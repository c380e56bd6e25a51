"""Makes the threads of a worker wait, in order, for their permit at a model."""

import hashlib
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from evalq_core.errors import Interrupted
from evalq_core.providers.call_context import AnnouncedLimits, Call, Usage
from evalq_workers.rate_limit.pace import Pace, SentCall
from evalq_workers.rate_limit.redis_store import RedisStore
from evalq_workers.rate_limit.replica import Replica
from evalq_workers.rate_limit.search import LONGEST_WAIT

if TYPE_CHECKING:
    from redis import Redis

KEY_PREFIX = "evalq:rate:"
_CHECK_SECONDS = 0.15
_LONGEST_LINE_SECONDS = 2.0
_LONGEST_POSTPONEMENT = 10.0
_STANDSTILL_SECONDS = 10.0


class Postponed(Interrupted):
    """Puts off a task whose line is long, so that its slot and thread go to other work."""

    def __init__(self, delay: float) -> None:
        self.delay = delay


class RatePermit:
    """Leave to send one request now. None of its methods blocks."""

    def __init__(self, replica: Replica, sent: SentCall, refusals: int = 0) -> None:
        self.refusals = refusals  # Of this call, before this permit.
        self._replica = replica
        self._sent = sent
        self._refusing_since = replica.pace.refusing_since
        self.retry_at: float | None = None
        self.retry_in = 0.0
        self.got_no_reply = self.was_rejected = False

    @property
    def refused_for(self) -> float:
        """Seconds for which this model has had refusals and no success, on any worker."""
        if self._refusing_since is None or self._replica.pace.refusing_since is None:
            return 0.0
        return max(0.0, self._replica.now() - self._refusing_since)

    def accepted(self, limits: AnnouncedLimits) -> None:
        self._refusing_since = None
        self._replica.report(partial(Pace.accepted, refusals=self.refusals))
        self._hear(limits)

    def refused(self, limits: AnnouncedLimits, retry_after: float | None) -> None:
        """Reports a refusal. This thread's next permit waits `retry_after`, up to a minute."""
        retry_after = min(retry_after, LONGEST_WAIT) if retry_after and retry_after > 0 else 0
        self.retry_at, self.retry_in = self._replica.now() + retry_after, retry_after
        self._hear(limits)
        now = self._replica.now()
        refusal = partial(
            Pace.refused,
            sent=self._sent,
            now=now,
            retry_after=retry_after,
            refusals=self.refusals,
        )
        self._replica.report(refusal, urgent=True)

    def rejected(self) -> None:
        self.was_rejected = True

    def unanswered(self) -> None:
        self.got_no_reply = True

    def used(self, usage: Usage) -> None:
        """Corrects the estimate of this call's tokens, and of those to come."""
        now = self._replica.now()
        self._replica.report(partial(Pace.used, sent=self._sent, now=now, usage=usage))

    def _hear(self, limits: AnnouncedLimits) -> None:
        requests, tokens = limits.get("requests"), limits.get("tokens")
        if requests or tokens:
            now = self._replica.now()
            self._replica.report(
                partial(Pace.hear, sent=self._sent, now=now, requests=requests, tokens=tokens)
            )


class _Line:
    """The threads that wait for one model. Only the first asks the replica."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._lock = threading.Lock()
        self._waiters: deque[threading.Event] = deque()
        self._this_thread = threading.local()
        self._postponed_until = 0.0

    def postpone_if_long(self, call: Call) -> None:
        """Raises Postponed if the line is long. Calls come back spaced as permits would be."""
        pace, now = self._replica.pace, time.monotonic()
        each = pace.cost(call, pace.expected_tokens(call))
        if pace.refusing_since and self._replica.now() - pace.refusing_since > _STANDSTILL_SECONDS:
            each = max(each, _LONGEST_LINE_SECONDS)
        if len(self._waiters) < max(2, _LONGEST_LINE_SECONDS / each):
            return
        back_at = max(self._postponed_until + each, now + _LONGEST_LINE_SECONDS / 2)
        self._postponed_until = min(back_at, now + _LONGEST_POSTPONEMENT)
        raise Postponed(random.uniform(0.5, 1) * (self._postponed_until - now))

    def wait_for_permit(self, call: Call, check: Callable[[], None]) -> RatePermit:
        check()
        previous = getattr(self._this_thread, "permit", None)
        retry_at = previous and previous.retry_at
        while retry_at and (left := retry_at - self._replica.now()) > 0:
            time.sleep(min(left, _CHECK_SECONDS))
            check()
        is_first = threading.Event()
        try:
            with self._lock:
                # A refused call has stood in line once already.
                self._waiters.insert(1 if retry_at else len(self._waiters), is_first)
                self._waiters[0].set()
            while not is_first.wait(_CHECK_SECONDS):
                check()
            check()
            while not isinstance(answer := self._replica.take(call), SentCall):
                check()  # Asking Redis may have taken as long as the sleep will.
                time.sleep(min(answer, _CHECK_SECONDS))
                check()
            refusals = previous.refusals + 1 if previous and retry_at else 0
            self._this_thread.permit = permit = RatePermit(self._replica, answer, refusals)
            return permit
        finally:
            with self._lock:
                self._waiters.remove(is_first)
                if self._waiters:
                    self._waiters[0].set()


class RateLimiter:
    """Gives out a worker's permits. Without a Redis client, the limit is this process's alone."""

    def __init__(self, redis_client: "Redis | None") -> None:
        self._redis = redis_client
        self._lock = threading.Lock()
        self._lines: dict[tuple[str, str], _Line] = {}

    def wait_for_permit(
        self, call: Call, check: Callable[[], None], *, may_postpone: bool = False
    ) -> RatePermit:
        """Blocks until the request may go. `check` is called often, and raises to give up."""
        name = (call.provider.rstrip("/"), call.model.model if call.model else "")
        with self._lock:
            if name not in self._lines:
                self._lines[name] = self._new_line(name)
            line = self._lines[name]
        if may_postpone:
            line.postpone_if_long(call)
        return line.wait_for_permit(call, check)

    def _new_line(self, name: tuple[str, str]) -> _Line:
        if self._redis is None:
            return _Line(Replica(time.monotonic, None))
        # A URL may hold a password or a key.
        key = KEY_PREFIX + hashlib.sha256(repr(name).encode()).hexdigest()[:32]
        return _Line(Replica(time.monotonic, RedisStore(self._redis, key).swap))
