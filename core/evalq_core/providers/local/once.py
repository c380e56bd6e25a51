"""Loading something heavy once, however many threads ask for it together."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Once(Generic[Key, Value]):
    """A cache of a function, where other threads wait for the first. A failure is not kept."""

    def __init__(self, load: Callable[[Key], Value]) -> None:
        self._load = load
        self._loaded: dict[Key, Value] = {}
        self._lock = threading.Lock()

    def __call__(self, key: Key) -> Value:
        if key not in self._loaded:
            with self._lock:
                if key not in self._loaded:
                    self._loaded[key] = self._load(key)
        return self._loaded[key]
