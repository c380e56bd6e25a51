"""Gets vectors from a provider, in requests that concurrent tasks share."""

import base64
import copy
import re
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from evalq_core.errors import CaseFailed, EvalqError, TransientError
from evalq_core.providers.call_context import Call, CallContext, Permit, Usage
from evalq_core.providers.embeddings.batch import Batch, Limits, Seat, Vector, join
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.exchange import Reply, attempt
from evalq_core.providers.faults import Fault
from evalq_core.providers.prices import charge_for, cost_of
from evalq_core.providers.replies import read_usage
from evalq_core.spec.model import ModelSpec

Keep = Callable[[str, Vector], None]

_ABOUT_THE_REQUEST = re.compile(
    r"batch|per[_ ]request|request too large|too many|(at most|less than|maximum of) \d+ "
    r"(items|inputs|elements|texts|requests)|array (length|too long)"
)
_FAILURES_BEFORE_GOING_ALONE = 2


class EmbeddingRequests:
    """What this process knows of one model at one endpoint."""

    def __init__(self, spec: ModelSpec, endpoint: Endpoint) -> None:
        self.spec, self.endpoint = spec, endpoint
        self.limits = Limits()
        self._failed_lately: deque[int] = deque(maxlen=2048)

    def fetch(self, seat: Seat, call_context: CallContext, keep: Keep) -> None:
        """Charges the task its share, and hands `keep` each vector, sound or not.

        Raises CaseFailed only when the provider refused this task's texts on their own.
        """
        call_context.settle()
        identity = hash(tuple(seat.texts))
        # A text that crashes the server must not use up the attempts of those sent beside it.
        alone = self._failed_lately.count(identity) >= _FAILURES_BEFORE_GOING_ALONE
        batch = Batch.of([seat]) if alone else self._join(seat, call_context)
        while True:
            if batch.seats[0] is seat:
                self._lead(batch, call_context, keep)
            else:
                batch.done.wait()
                self._collect(batch, seat, call_context, keep)
            if batch.vectors is not None:
                return
            if batch.error is not None:
                if isinstance(batch.error, TransientError):
                    self._failed_lately.append(identity)
                raise copy.copy(batch.error)
            call_context.settle()
            half = next((half for half in batch.halves if seat in half.seats), None)
            if half is None:
                call_context.check()  # Or each task of a stopped run would lead a batch.
            batch = half or self._join(seat, call_context)

    def _join(self, seat: Seat, call_context: CallContext) -> Batch:
        """A batch grows while its leader waits, so a money cap must bound it beforehand."""
        limits, budget = self.limits, call_context.request_budget
        if budget is not None and (fullest := cost_of(self.spec, Usage(limits.tokens))):
            limits = replace(limits, tokens=int(limits.tokens * min(1, budget / fullest)))
        return join((self, call_context.scope), seat, limits)

    def _lead(self, batch: Batch, call_context: CallContext, keep: Keep) -> None:
        try:
            batch.linger()
            while not batch.done.is_set():
                call = Call(self.endpoint.base_url, self.spec, batch.tokens, embedding=True)
                with call_context.permit(call) as permit:
                    batch.close()
                    if self._send(batch, permit):
                        batch.done.set()
                        self._collect(batch, batch.seats[0], call_context, keep)
        finally:
            batch.close()
            batch.done.set()

    def _collect(self, batch: Batch, seat: Seat, call_context: CallContext, keep: Keep) -> None:
        if (charge := batch.charges.get(seat)) is not None:
            call_context.charge(charge)
        if batch.vectors is not None:
            for text in seat.texts:
                keep(text, batch.vectors[text])

    def _send(self, batch: Batch, permit: Permit) -> bool:
        """Settles the batch's outcome, or returns False if it must be sent again."""
        body: dict[str, Any] = {"model": self.spec.model, "input": list(batch.texts)}
        if self.limits.base64:
            body["encoding_format"] = "base64"
        try:
            reply = attempt(self.endpoint, "/embeddings", body, permit, self.spec.timeout)
        except EvalqError as error:
            batch.error = error
            return True
        if reply is None:
            return False
        if isinstance(reply, Reply):
            self._accept(batch, reply.body)
        elif "encoding_format" in body and _refuses_base64(reply):
            self.limits.base64 = False
            return False
        else:
            self._handle_refusal(batch, reply)
        return True

    def _accept(self, batch: Batch, body: dict[str, Any]) -> None:
        usage = read_usage(body.get("usage"))
        if usage or body.get("data"):
            batch.share_out(charge_for(self.spec, usage))
        try:
            items = sorted(body["data"], key=lambda item: item.get("index") or 0)
            vectors = [_vector(item["embedding"]) for item in items]
            indexes = [item.get("index") or 0 for item in items]
            if any(indexes) and indexes != list(range(len(items))):
                raise ValueError("the indexes do not match the inputs")
            batch.vectors = dict(zip(batch.texts, vectors, strict=True))
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError):
            batch.error = TransientError(f"{self.spec.model} did not return one vector a text.")

    def _handle_refusal(self, batch: Batch, fault: Fault) -> None:
        error = fault.error(self.spec.model, self.endpoint)
        if isinstance(error, CaseFailed) and len(batch.texts) > 1:
            self._learn_limits(batch, fault)
        if isinstance(error, CaseFailed) and len(batch.seats) > 1:
            batch.halve()
        else:
            batch.error = error

    def _learn_limits(self, batch: Batch, fault: Fault) -> None:
        if not _ABOUT_THE_REQUEST.search(fault.words):
            return
        if "token" in fault.words:
            self.limits.tokens = min(self.limits.tokens, batch.tokens // 2)
            return
        sent = len(batch.texts)
        named = [int(number) for number in re.findall(r"\d+", fault.message)]
        limit = max((number for number in named if 0 < number < sent), default=sent // 2)
        self.limits.inputs = min(self.limits.inputs, limit)


def _refuses_base64(fault: Fault) -> bool:
    words = f"{fault.param} {fault.words}"
    return fault.is_bad_request and ("encoding_format" in words or "base64" in words)


def _vector(given: Any) -> Vector:
    if isinstance(given, str):
        return np.frombuffer(base64.b64decode(given), dtype="<f4")
    with np.errstate(over="ignore"):
        vector = np.array(given, dtype=np.float32)
    return vector if vector.ndim == 1 else np.zeros(0, dtype=np.float32)
