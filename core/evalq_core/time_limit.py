"""Runs code with a time limit, in a thread that can be left behind."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

_SECONDS_BETWEEN_CHECKS = 0.25

# What the code returned or raised, and when by `time.perf_counter`.
Outcome = tuple[Any, BaseException | None, float]

# Set once any code has run past its limit in this process, where it may still be running.
overran = threading.Event()
_running: set[Future[Outcome]] = set()


class _Abandoned(BaseException):
    """Raised inside a thread that nobody waits for any more."""


def run_within(
    seconds: float,
    work: Callable[[], Any],
    check: Callable[[], None] = lambda: None,
    *,
    interrupt: bool = False,
) -> Outcome:
    """Runs the work. Raises TimeoutError at the limit, or whatever `check` raises meanwhile.

    `interrupt` then ends a loop in Python at once, and a blocked call when it returns.
    """
    outcome: Future[Outcome] = Future()

    def run() -> None:
        with suppress(_Abandoned):
            try:
                ended: Outcome = work(), None, time.perf_counter()
            except BaseException as error:
                ended = None, error, time.perf_counter()
            outcome.set_result(ended)

    thread = threading.Thread(target=run, name="evalq-user-code", daemon=True)
    _running.add(outcome)
    try:
        thread.start()
        while seconds > 0:
            seconds -= _own_time_waiting(outcome, min(_SECONDS_BETWEEN_CHECKS, seconds))
            if outcome.done():
                return outcome.result()
            check()
        overran.set()
        raise TimeoutError
    finally:
        _running.discard(outcome)
        if interrupt and not outcome.done() and thread.ident is not None:
            ident = ctypes.c_ulong(thread.ident)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Abandoned))


def _own_time_waiting(outcome: Future[Outcome], seconds: float) -> float:
    """Calls take turns at the interpreter, so the time that it was busy is shared among them."""
    wall, cpu, calls = time.perf_counter(), time.process_time(), len(_running)
    wait([outcome], seconds)
    passed = time.perf_counter() - wall
    busy = min(passed, max(time.process_time() - cpu, passed - seconds))
    return passed - busy + busy / max(calls, len(_running))
