"""One task's account of its provider calls: permits, charges and cache entries."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from evalq_core.errors import Interrupted, RunBlocked
from evalq_core.jsontext import digest
from evalq_core.providers.call_context import Call, Charge
from evalq_core.settings import address_of
from evalq_core.store.queue.writes import (
    Claimed,
    Receipt,
    Requeue,
    ReservationRequest,
    Slip,
    TaskResult,
)
from evalq_core.store.schema.tables import ANSWER
from evalq_core.tags import new_tag
from evalq_scheduler.names import URGENT, priority_of
from evalq_workers.batch_writer import BatchWriter, Price
from evalq_workers.forecast import REQUEST_SHARE
from evalq_workers.heartbeat import Heartbeat
from evalq_workers.loaded_runs import LoadedRun
from evalq_workers.rate_limit.limiter import Permit, RateLimiter
from evalq_workers.slots import Slots

REFUSED_SECONDS_TO_PAUSE = 300


@dataclass(frozen=True, slots=True)
class Shared:
    """What all the tasks of a worker share."""

    writer: BatchWriter
    slots: Slots
    limiter: RateLimiter
    heartbeat: Heartbeat
    stopping: threading.Event


class TaskCallContext:
    """A call keeps its slot until its reply is stored, so a crash repeats only calls in flight."""

    def __init__(self, shared: Shared, loaded: LoadedRun, task: Claimed, claimed_at: float) -> None:
        self._shared = shared
        self._loaded = loaded
        self._task = task
        self._claimed_at = claimed_at
        self._slip = Slip(loaded.run.id, task)
        self.has_called = False
        self._has_slot = False
        self._was_refused = False
        self._has_remembered = False
        self._hold: ReservationRequest | None = None
        self._current: tuple[Call, Permit] | None = None

    @property
    def scope(self) -> str:
        return self._loaded.run.id

    @property
    def request_budget(self) -> float | None:
        cap = self._loaded.run.max_cost
        return cap and cap * REQUEST_SHARE

    def check(self) -> None:
        shared = self._shared
        if (
            shared.stopping.is_set()
            or not self._loaded.active
            or not shared.heartbeat.has_held_since(self._claimed_at)
        ):
            raise Interrupted

    @contextmanager
    def permit(self, call: Call) -> Iterator["_CountedPermit"]:
        # A refused call keeps its slot and its hold, and so its place ahead of newer calls.
        if not (self._was_refused and self._has_slot):
            self._take_slot(call)
        # Later calls would start their task over, and other tasks wait for a shared request.
        may_postpone = not (self.has_called or call.embedding)
        permit = self._shared.limiter.wait_for_permit(call, self.check, may_postpone=may_postpone)
        self._current = call, permit
        self.has_called = True
        self._slip.calls += 1
        self._note_server(call)
        try:
            yield _CountedPermit(permit, self._slip, partial(self._presume_billed, call))
        finally:
            self._current = None
            self._was_refused = permit.retry_at is not None
        if call.model is None:
            self._loaded.forecasts[self._task.step].observe_application()
        if permit.refused_for > REFUSED_SECONDS_TO_PAUSE:
            raise RunBlocked(
                f"{call.model.model if call.model else 'The target'} has refused every call for "
                f"{REFUSED_SECONDS_TO_PAUSE // 60} minutes. Its daily limit may be used up."
            )

    def charge(self, charge: Charge) -> None:
        self._slip.charges[new_tag()] = charge
        if self._current is None:
            return
        call, permit = self._current
        if not call.embedding:  # Its charge is only this task's share of the request.
            permit.used(charge.usage)
        self._loaded.forecasts[self._task.step].observe(call, charge)
        if charge.cost is None and call.model is not None:
            self._slip.presumed += self._hold.amount if self._hold else 0
        elif charge.cost is None and self._loaded.run.max_cost is not None:
            self.note(f"{charge.model} has no known price, so what it spends is outside the cap.")

    def recall(self, keys: Sequence[str]) -> dict[str, bytes]:
        if not (self._loaded.run.config.cache or self._has_remembered) and self._task.first_claim:
            return {}
        stored_as = {self._cache_key(key): key for key in keys}
        self._slip.recall = list(stored_as)
        return {stored_as[key]: value for key, value in self._store().cached.items()}

    def remember(self, key: str, value: bytes) -> None:
        self._has_remembered = True
        self._slip.cache[self._cache_key(key)] = value

    def note(self, text: str) -> None:
        if text not in self._loaded.noted:
            self._loaded.noted.add(text)
            self._slip.notes.append(text)

    def settle(self) -> None:
        slip = self._slip
        if slip.charges or slip.cache or slip.release:
            self._store()
        self._free_slot()

    def finish(self, result: TaskResult | Requeue, pause: str | None = None) -> None:
        """Stores the result, with whatever was paid for it, in one transaction."""
        self._slip.pause = pause
        has_ended_well = isinstance(result, TaskResult) and result.status != "error"
        if has_ended_well and not self._loaded.run.config.cache:
            self._slip.cache.clear()
        self._slip.result = result
        try:
            self._store()
        except Exception as error:
            reason = f"its result could not be stored ({type(error).__name__})"
            self._slip = replace(self._slip, result=TaskResult("error", reason=reason))
            self._store()

    def _take_slot(self, call: Call) -> None:
        self.settle()
        self.check()
        if hold := self._hold_for(call):
            asking = Slip(self.scope, hold=hold)
            receipt = self._submit(asking, partial(self._hold_for, call))
            if receipt.waiting or not receipt.active or asking.hold is None:
                raise Interrupted
            self._slip.release, self._hold = asking.hold.id, asking.hold
        self._shared.slots.acquire(priority_of(self._loaded.run.tasks_total) == URGENT, self.check)
        self._has_slot = True

    def _note_server(self, call: Call) -> None:
        if call.model and (seen := (self._task.step, call.provider)) not in self._loaded.servers:
            self._loaded.servers.add(seen)
            self._slip.server = call.model.model, address_of(call.provider)

    def _presume_billed(self, call: Call) -> None:
        self._slip.presumed += self._hold.likely if self._hold else 0
        self.note(
            f"Some calls to {call.model.model if call.model else 'the target'} got no reply. "
            "If they were billed, that is not in the cost."
        )

    def _store(self) -> Receipt:
        try:
            receipt = self._submit(self._slip)
        finally:
            self._free_slot()
        self._slip = Slip(self.scope, self._task)
        return receipt

    def _submit(self, slip: Slip, price: Price | None = None) -> Receipt:
        receipt = self._shared.writer.submit(slip, price)
        if not receipt.active:
            self._loaded.active = False
        return receipt

    def _free_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._shared.slots.release()

    def _cache_key(self, key: str) -> str:
        """With the cache off, a task still finds its own replies when it runs again."""
        if self._loaded.run.config.cache:
            return key
        return digest([self.scope, self._task.id, key])

    def _hold_for(self, call: Call) -> ReservationRequest | None:
        """None, which is the quick way, unless the run has a limit that slots do not keep."""
        run, worker = self._loaded.run, self._shared.heartbeat.worker
        target = run.config.target if self._task.step == ANSWER else None
        run_limit, target_limit = (
            None if limit is None or (worker.embedded and limit >= worker.slots) else limit
            for limit in (run.concurrency, target.concurrency if target else None)
        )
        amount = likely = 0.0
        if run.max_cost is not None:
            amount, likely = self._loaded.forecasts[self._task.step].costs(call, run.max_cost)
        elif run_limit is None and target_limit is None:
            return None
        return ReservationRequest(new_tag(), amount, likely, run_limit, target_limit)


@dataclass(frozen=True, slots=True)
class _CountedPermit:
    permit: Permit
    slip: Slip
    unanswered: Callable[[], None]

    def accepted(self, headers: Mapping[str, str]) -> None:
        self.permit.accepted(headers)

    def refused(self, headers: Mapping[str, str], retry_after: float | None) -> None:
        self.slip.refusals += 1
        self.permit.refused(headers, retry_after)
