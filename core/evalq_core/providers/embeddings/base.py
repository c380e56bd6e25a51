"""What every embedder is, wherever it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from evalq_core.providers.call_context import CallContext
from evalq_core.spec.model import ModelSpec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Embedding:
    """A finite vector that is not zero. `pieces` is above 1 when a long text was pooled."""

    vector: NDArray[np.float32]
    pieces: int = 1


class Embedder(Protocol):
    """Shared by a worker's threads. A failure is raised, as one of `evalq_core.errors`."""

    def embed(self, texts: Sequence[str], call_context: CallContext) -> list[Embedding]: ...


def embedder_for(spec: ModelSpec) -> Embedder:
    if spec.is_local:
        from evalq_core.providers.local.embedder import local_embedder

        return local_embedder(spec)

    from evalq_core.providers.embeddings.remote import RemoteEmbedder

    return RemoteEmbedder(spec)
