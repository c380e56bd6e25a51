"""What a worker and its child process tell each other, as pickles over a pair of pipes."""

import io
import pickle
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

from evalq_core.providers.call_context import Charge


class Event(IntEnum):
    """A child sends `(event, number, payload)`."""

    LOADING = auto()
    LOADED = auto()
    ALIVE = auto()
    WAITING = auto()  # Its calls, up to that number, use no CPU.
    REPLY = auto()


@dataclass(frozen=True, slots=True)
class Request:
    """A call of a method, which is given a call context after its `arguments`.

    `maker` is a pickled callable that makes the object, once in each process. With no `method`,
    the object itself is the reply.
    """

    maker: bytes
    method: str | None = None
    arguments: tuple[Any, ...] = ()


@dataclass(slots=True)
class Reply:
    """`left_running` says that code ran past its time limit, so its process should be replaced."""

    value: Any = None
    error: Exception | None = None
    charges: list[Charge] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_running: bool = False


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A user's own kind of text, such as an enum, would make the worker import their module.
        return (str, ("".join(value),)) if isinstance(value, str) else NotImplemented


def pickled(reply: Reply) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(reply)
    return buffer.getvalue()
