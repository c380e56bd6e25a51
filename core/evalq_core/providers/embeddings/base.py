"""What every embedder is, wherever it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from evalq_core.providers.call_context import CallContext


@dataclass(frozen=True, slots=True)
class Embedding:
    """A finite vector that is not zero. `pieces` is above 1 when a long text was pooled."""

    vector: NDArray[np.float32]
    pieces: int = 1

    def to_bytes(self) -> bytes:
        return self.pieces.to_bytes(4, "little") + self.vector.astype("<f4").tobytes()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(np.frombuffer(stored, "<f4", offset=4), int.from_bytes(stored[:4], "little"))


class Embedder(Protocol):
    """Turns texts into vectors, for any thread. A failure is one of `evalq_core.errors`."""

    def embed(self, texts: Sequence[str], call_context: CallContext) -> list[Embedding]: ...
