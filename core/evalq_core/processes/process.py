"""One child process, as its worker sees it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue

from evalq_core.processes.child import EXIT_SECONDS
from evalq_core.processes.messages import Event, Reply, Request

LOAD_SECONDS = 600
POLL_SECONDS = 0.1
_GRACE_SECONDS = 1
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from evalq_core.processes.child import main; main({parent})"
)


class Ended(Exception):
    """The process ended during a call. With `shared`, another call may have been the cause."""

    def __init__(self, how: str, *, stuck: bool, loading: bool, shared: bool) -> None:
        super().__init__(how)
        self.stuck, self.loading, self.shared = stuck, loading, shared


class Process:
    """A child process. Its pool's condition, `changed`, guards the public attributes."""

    def __init__(self, changed: threading.Condition) -> None:
        self.calls: dict[int, Future[bytes]] = {}
        self.is_retired = False
        self.is_reserved = False
        self.is_loading = True
        self.loaded_at = 0.0
        self._changed = changed
        self._latest = self._waiting_up_to = self._heard = 0
        self._is_stuck = False
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        started: Future[subprocess.Popen[bytes]] = Future()
        self._reader = threading.Thread(
            target=self._watch, args=(started,), name="evalq-child", daemon=True
        )
        self._reader.start()
        self._popen = started.result()
        threading.Thread(target=self._send, name="evalq-child", daemon=True).start()

    @property
    def only_waits(self) -> bool:
        return not self.calls or self._waiting_up_to == self._latest

    def admit(self) -> int:
        """Gives a new call its number. Hold the condition."""
        self._latest += 1
        self.calls[self._latest] = Future()
        return self._latest

    def call(self, number: int, request: Request, limit: float, check: Callable[[], None]) -> Reply:
        """Raises Ended, or whatever `check` raises meanwhile."""
        try:
            self._outbox.put(pickle.dumps((number, request)))
            reply: Reply = pickle.loads(self._await(self.calls[number], limit, check))
            self.is_retired |= reply.left_running
            return reply
        finally:
            with self._changed:
                self.is_retired |= not self.calls.pop(number).done()
                self.is_reserved = False
                if self.is_retired and not self.calls:
                    self.kill()
                self._changed.notify_all()

    def kill(self) -> None:
        """Ends it at once, with any processes that the user's code started."""
        self.is_retired = True
        if self._popen.returncode is None:
            self._kill_group()

    def ask_to_exit(self) -> None:
        self.is_retired = True
        self._outbox.put(None)

    def join(self) -> None:
        self._reader.join(EXIT_SECONDS)
        self.kill()

    def _await(self, reply: Future[bytes], limit: float, check: Callable[[], None]) -> bytes:
        """The child keeps the time limit, unless its interpreter is stuck and it falls silent.

        Polls are counted, not seconds, so that a pause of this process is not held against it.
        """
        heard, silent, loading = self._heard, 0, 0
        while not wait([reply], POLL_SECONDS).done:
            check()
            loading = loading + 1 if self.is_loading else 0
            silent = silent + 1 if heard == self._heard and not loading else 0
            heard = self._heard
            if self._popen.poll() is not None:
                self._kill_group()  # One of its own children still holds the pipe.
                self._fail_calls()
            elif (
                silent * POLL_SECONDS > max(limit, _GRACE_SECONDS)
                or loading * POLL_SECONDS > LOAD_SECONDS
            ):
                self._is_stuck = True
                self.kill()
        return reply.result()

    def _send(self) -> None:
        """On a thread of its own: a stuck process reads nothing, so a write may block."""
        assert self._popen.stdin is not None
        with suppress(OSError), self._popen.stdin as pipe:
            while (message := self._outbox.get()) is not None:
                pipe.write(message)
                pipe.flush()

    def _watch(self, started: Future[subprocess.Popen[bytes]]) -> None:
        """Starts the child too, since Linux ties its life to the thread that started it."""
        try:
            # In a session of its own, Ctrl-C does not reach it, and calls in flight can finish.
            self._popen = popen = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM.format(parent=os.getpid()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(popen)
        assert popen.stdout is not None
        with popen.stdout, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._hear(*pickle.load(popen.stdout))
        self.is_retired = True
        with suppress(subprocess.TimeoutExpired):
            popen.wait(EXIT_SECONDS)
        self._kill_group()
        popen.wait()
        self._fail_calls()
        self.ask_to_exit()

    def _hear(self, event: int, number: int, payload: bytes) -> None:
        with self._changed:
            self._heard += 1
            if event == Event.REPLY:
                if (call := self.calls.get(number)) and not call.done():
                    call.set_result(payload)
            elif event == Event.WAITING:
                self._waiting_up_to = number
                self._changed.notify_all()
            elif event != Event.ALIVE:
                self.is_loading, self.loaded_at = event == Event.LOADING, time.monotonic()

    def _kill_group(self) -> None:
        with suppress(OSError):
            if sys.platform == "win32":
                self._popen.kill()
            else:
                os.killpg(self._popen.pid, signal.SIGKILL)

    def _fail_calls(self) -> None:
        status = self._popen.returncode
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        with self._changed:
            self.is_retired = True
            unfinished = [call for call in self.calls.values() if not call.done()]
            shared = len(unfinished) > 1
            for call in unfinished:
                call.set_exception(
                    Ended(str(how), stuck=self._is_stuck, loading=self.is_loading, shared=shared)
                )
            self._changed.notify_all()
