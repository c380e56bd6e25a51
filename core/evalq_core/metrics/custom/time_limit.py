"""A limit on the time that a user's code may take, which works outside the main thread."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from evalq_core.errors import CaseFailed
from evalq_core.providers.call_context import CallContext

_SECONDS_BETWEEN_CHECKS = 0.25

T = TypeVar("T")


class _Abandoned(BaseException):
    """Raised inside a thread that nobody waits for any more."""


def within(seconds: float, work: Callable[[], T], call_context: CallContext) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        with suppress(_Abandoned):
            try:
                outcome.set_result(work())
            except BaseException as error:
                if not outcome.done():
                    outcome.set_exception(error)

    thread = threading.Thread(target=run, name="evalq-metric", daemon=True)
    thread.start()
    deadline = time.monotonic() + seconds
    try:
        while not wait([outcome], min(_SECONDS_BETWEEN_CHECKS, seconds)).done:
            call_context.check()
            if time.monotonic() >= deadline:
                raise CaseFailed(f"The metric ran for over {seconds:g} s. Raise its `timeout`.")
    finally:
        if not outcome.done():
            _interrupt(thread)
    return outcome.result()


def _interrupt(thread: threading.Thread) -> None:
    """Ends a loop in Python at once, and a blocked call when it returns."""
    if thread.is_alive() and thread.ident is not None:
        ident = ctypes.c_ulong(thread.ident)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Abandoned))
