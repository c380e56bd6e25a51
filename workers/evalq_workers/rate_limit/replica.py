"""One process's copy of a model's pace, kept in step with the cluster's by compare-and-set."""

import random
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from evalq_core.providers.call_context import Call
from evalq_workers.rate_limit.pace import IDLE_SECONDS, Pace, SentCall

_JSON = TypeAdapter(Pace)
_SYNC_SECONDS = 0.1
_JITTER_SECONDS = 0.03
_UNSHARED_SECONDS = 0.015  # How much of the limit all workers together may use before they tell.
_CONTEND_SECONDS = 0.04

Change = Callable[[Pace], object]


class Swapped(NamedTuple):
    """The result of a compare-and-set. `found` is what stood in the way, or None if it was set."""

    found: bytes | None
    time: float


Swap = Callable[[bytes, bytes], Swapped | None]
"""Stores the second value if the first, or none, is there. None when the store is out of reach."""


class Replica:
    """A local copy of the shared pace. Any thread may `report`, and one at a time `take`."""

    def __init__(self, clock: Callable[[], float], swap: Swap | None) -> None:
        self.pace = Pace()
        self._clock = clock
        self._swap = swap
        self._name = secrets.token_hex(4)
        self._offset: float | None = None
        self._reports: deque[tuple[Change, bool]] = deque()
        self._unshared: list[Change] = []
        self._unshared_cost = 0.0
        self._stored = b""
        self._synced_at = -float("inf")
        self._cut_off = False

    def now(self) -> float:
        """The time on the store's clock."""
        return self._clock() + (self._offset or 0)

    def report(self, change: Change, *, urgent: bool = False) -> None:
        """Queues a change for before the next call. Other workers hear an urgent one by then."""
        self._reports.append((change, urgent))

    def take(self, call: Call) -> SentCall | float:
        """Leave to send now, or else the seconds after which to ask again."""
        urgent = self._apply_reports()
        self._drop_if_stale()
        cost = self.pace.cost(call, self.pace.expected_tokens(call))
        workers = max(1, len(self.pace.workers))
        due = self.pace.free_at <= self.now()
        if self._swap and (
            urgent
            or self._clock() - self._synced_at > _SYNC_SECONDS
            or (due and (self._unshared_cost + cost) * workers > _UNSHARED_SECONDS)
        ):
            sent = self._take_from_store(call, self._swap)
        else:
            sent = self._take_alone(call, cost) if due else None
        if sent:
            return sent
        # Workers wake in random order, so that each gets its part.
        jitter = random.uniform(0, min(cost * (workers - 1), _JITTER_SECONDS))
        return max(0, self.pace.free_at - self.now()) + jitter

    def _apply_reports(self) -> bool:
        any_urgent = False
        while self._reports:
            change, urgent = self._reports.popleft()
            change(self.pace)
            any_urgent |= urgent
            if self._swap:
                self._unshared.append(change)
        return any_urgent

    def _take_alone(self, call: Call, cost: float) -> SentCall:
        now = self.now()
        if self._swap:
            self._unshared.append(partial(Pace.send, call=call, now=now))
            self._unshared_cost += cost
        return self.pace.send(call, now, max(1, len(self.pace.workers)) if self._cut_off else 1)

    def _take_from_store(self, call: Call, swap: Swap) -> SentCall | None:
        give_up_at = self._clock() + _CONTEND_SECONDS
        while True:
            now = self.now()
            draft = _JSON.validate_json(_JSON.dump_json(self.pace))
            draft.attend(self._name, now)
            sent = draft.send(call, now) if draft.free_at <= now else None
            # Until the store's clock is known, our times must not reach it.
            writing = self._offset is not None and (sent or self._unshared)
            value = _JSON.dump_json(draft) if writing else b""
            reply = swap(self._stored, value)
            self._cut_off = reply is None
            self._synced_at = self._clock()
            if reply is None:
                self._forget_unshared()
                return self._take_alone(call, 0) if sent else None
            self._set_clock(reply.time)
            if reply.found is not None:
                self._adopt(reply.found)
            elif writing:
                self.pace, self._stored = draft, value
                self._forget_unshared()
                return sent
            nothing_to_write = self.pace.free_at > self.now() and not self._unshared
            if nothing_to_write or self._clock() > give_up_at:
                return None

    def _set_clock(self, store_time: float) -> None:
        offset = store_time - self._clock()
        if self._offset is None:
            self.pace = Pace(last_sent_at=store_time)
            self._forget_unshared()
        elif offset > self._offset - 0.5:
            # A late reply makes the store's clock look slow, so small steps back are taken slowly.
            offset = max(offset, self._offset - 0.001)
        self._offset = offset

    def _adopt(self, stored: bytes) -> None:
        self._stored = stored
        with suppress(ValidationError):  # What cannot be read is overwritten.
            self.pace = _JSON.validate_json(stored)
            self._drop_if_stale()
            for change in self._unshared:
                change(self.pace)

    def _drop_if_stale(self) -> None:
        """A pace from the future means that the store's clock was set back."""
        if not -1 < self.now() - self.pace.last_sent_at < IDLE_SECONDS:
            self.pace = Pace(last_sent_at=self.now())

    def _forget_unshared(self) -> None:
        self._unshared.clear()
        self._unshared_cost = 0
