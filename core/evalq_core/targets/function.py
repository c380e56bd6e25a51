"""An application that is a Python function, sync or async."""

import asyncio
import copy
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any

from evalq_core import usercode
from evalq_core.cases.answers import parse_answer
from evalq_core.cases.case import Answer, Case, Timing
from evalq_core.errors import InputError, RunBlocked, TransientError, UserFault
from evalq_core.providers.call_context import Call, CallContext
from evalq_core.providers.scrub import excerpt, secrets_in_environment
from evalq_core.spec.target import PythonTarget
from evalq_core.targets.application import charge_usage
from evalq_core.targets.base import Target
from evalq_core.targets.filling import messages_of
from evalq_core.time_limit import Outcome, run_until, seconds_until

_OFFERED = ("input", "context", "metadata", "messages")
_starting = threading.Lock()


class FunctionAnswerer(Target):
    """A target that calls the user's function."""

    def __init__(self, spec: PythonTarget, code_root: str | None) -> None:
        self.spec = spec
        self._function: Callable[..., Any] = usercode.load(spec.python, code_root)
        self._parameters = _match_parameters(self._function, spec.python)
        self.version = usercode.source_hash(self._function)

    def answer(self, case: Case, call_context: CallContext) -> Answer:
        with call_context.permit(Call(self.spec.python, None)) as permit:
            started = time.perf_counter()
            result, error, ended = self._call(case, started + self.spec.timeout)
            permit.accepted({})
            if error is not None:
                raise self._failure(error)
            timing = Timing(ended - started)
            if not isinstance(result, Mapping):
                return parse_answer(result, timing=timing, metered=False)
            metered = charge_usage(self.spec, result.get("usage"), call_context)
            if "output" not in result:
                raise UserFault(f"{self.spec.label} returned a mapping without the key `output`.")
            output, context = result["output"], result.get("context")
            return parse_answer(output, context, timing=timing, metered=metered)

    def _call(self, case: Case, deadline: float) -> Outcome:
        positional, named = self._arguments(case)
        try:
            outcome = run_until(deadline, lambda: self._function(*positional, **named))
            return _awaited(outcome[0], deadline) if inspect.isawaitable(outcome[0]) else outcome
        except TimeoutError:
            message = f"{self.spec.label} timed out after {self.spec.timeout:g} s."
            raise TransientError(message) from None

    def _arguments(self, case: Case) -> tuple[list[Any], dict[str, Any]]:
        positional, named = [], {}
        for parameter, field in self._parameters:
            value = (
                messages_of(case) if field == "messages" else copy.deepcopy(getattr(case, field))
            )
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[parameter.name] = value
        return positional, named

    def _failure(self, error: BaseException) -> Exception:
        said = excerpt(str(error), secrets_in_environment())
        if isinstance(error, TransientError):
            return TransientError(said, error.retry_after)
        if isinstance(error, RunBlocked):
            return RunBlocked(said)
        message = f"{self.spec.label} raised {type(error).__name__}: {said}"
        return UserFault(message, {"raised_at": usercode.place_of(error)})


def _match_parameters(function: Any, reference: str) -> list[tuple[inspect.Parameter, str]]:
    """Each parameter that is to be given, with the field of the case that it gets."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise InputError(f"The target {reference} is not a Python function.") from None
    asks_by_name = any(parameter.name in ("input", "messages") for parameter in parameters)
    matched = []
    for position, parameter in enumerate(parameters):
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name in _OFFERED and not variadic:
            matched.append((parameter, parameter.name))
        elif position == 0 and not asks_by_name and parameter.kind is not parameter.VAR_KEYWORD:
            # By position, since a decorator's wrapper may not take the name that it shows.
            matched.append((inspect.Parameter("input", parameter.POSITIONAL_ONLY), "input"))
        elif parameter.default is parameter.empty and not variadic:
            raise InputError(
                f"The target {reference} requires `{parameter.name}`, which a case does not give. "
                "After the input, it may take `context`, `metadata` and `messages`."
            )
    if not any(field != "context" for _, field in matched):
        raise InputError(f"The target {reference} must take the input as its first parameter.")
    return matched


def _awaited(awaitable: Awaitable[Any], deadline: float) -> Outcome:
    with _starting:
        loop = _event_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(_finish(awaitable), loop)
    try:
        return future.result(seconds_until(deadline))
    finally:
        future.cancel()


async def _finish(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return await awaitable, None, time.perf_counter()
    except BaseException as error:  # A sys.exit() that got out would stop the loop for every case.
        return None, error, time.perf_counter()


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the process: an application's async clients stay bound to the first that they see."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="evalq-target-loop", daemon=True).start()
    return loop
