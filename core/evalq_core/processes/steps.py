"""Describes and calls a target or a metric that lives in a child process."""

import pickle
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalq_core.errors import CaseFailed, InputError, RunBlocked, UserFault
from evalq_core.processes.messages import Request
from evalq_core.processes.pool import Pool, Role, pool_of
from evalq_core.processes.process import LOAD_SECONDS, Ended
from evalq_core.providers.call_context import CallContext
from evalq_core.sourcehash import text_hash

# Planning asks about the same code several times, and each answer costs an import.
_REMEMBERED_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Description:
    """What is known of the user's code without importing it here. `files` have their hashes."""

    version: str
    timeout: float
    files: Mapping[str, str | None]
    required: frozenset[str] = frozenset()
    reads_transcript: bool = False


_described: dict[bytes, tuple[float, Description]] = {}


def describe(name: str, describer: Callable[[], Description]) -> Description:
    """Runs `describer` in a new process, which sees the code that is on disk now."""
    key = pickle.dumps((repr(describer), Path.cwd(), sys.path))
    for old, (at, _) in list(_described.items()):
        if time.monotonic() - at > _REMEMBERED_SECONDS:
            _described.pop(old, None)
    _, known = _described.get(key, (0, None))
    if known and all(text_hash(file) == then for file, then in known.files.items()):
        return known
    pool = Pool("scoring")
    try:
        reply = pool.call(Request(pickle.dumps(describer)))
    except Ended as ended:
        raise InputError(_load_failure(name, ended)) from None
    finally:
        pool.close()
    if reply.error is not None:
        raise InputError(str(reply.error))
    found: Description = reply.value
    _described[key] = time.monotonic(), found
    return found


def require_version(name: str, found: str | None, planned: str) -> None:
    """For a child that starts in the middle of a run."""
    if found != planned:
        raise RunBlocked(
            f"The source of {name} is not what the run started with. "
            "Restore it, or start a new run."
        )


class ChildStep:
    """A target or a metric that `maker` makes, once in each of a run's processes."""

    def __init__(
        self, name: str, role: Role, maker: Callable[[], Any], limit: float, too_slow: Exception
    ) -> None:
        self._name = name
        self._role: Role = role
        self._maker = pickle.dumps(maker)
        self._limit = limit
        self._too_slow = too_slow

    def call(self, method: str, arguments: tuple[Any, ...], call_context: CallContext) -> Any:
        pool = pool_of(call_context.scope, self._role)
        request = Request(self._maker, method, arguments)
        try:
            reply = pool.call(request, self._limit, call_context.check)
        except Ended as ended:
            if ended.loading:
                raise RunBlocked(_load_failure(self._name, ended)) from None
            if ended.stuck:
                raise type(self._too_slow)(str(self._too_slow)) from None
            raise UserFault(f"{self._name} ended its process ({ended}).") from None
        except (pickle.PickleError, ImportError, AttributeError) as error:
            raise CaseFailed(f"{self._name} must return plain values ({error}).") from None
        for charge in reply.charges:
            call_context.charge(charge)
        for note in reply.notes:
            call_context.note(note)
        if isinstance(reply.error, InputError):  # It could be loaded when the run began.
            raise RunBlocked(str(reply.error))
        if reply.error is not None:
            raise reply.error
        return reply.value


def _load_failure(name: str, ended: Ended) -> str:
    what = f"took over {LOAD_SECONDS} s" if ended.stuck else f"ended its process ({ended})"
    return f"Cannot load {name}: that {what}."
