"""Runs a user's code with a deadline, in a thread that can be left behind."""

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


class _Abandoned(BaseException):
    """Raised inside a thread that nobody waits for any more."""


def run_until(
    deadline: float,
    work: Callable[[], Any],
    check: Callable[[], None] = lambda: None,
    *,
    interrupt: bool = False,
) -> Outcome:
    """Runs the work. Raises TimeoutError at the deadline, or whatever `check` raises meanwhile.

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
    thread.start()
    try:
        while not wait([outcome], min(_SECONDS_BETWEEN_CHECKS, seconds_until(deadline))).done:
            check()
            if not seconds_until(deadline):
                raise TimeoutError
    finally:
        if interrupt and not outcome.done() and thread.ident is not None:
            ident = ctypes.c_ulong(thread.ident)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Abandoned))
    return outcome.result()


def seconds_until(deadline: float) -> float:
    return max(deadline - time.perf_counter(), 0)
