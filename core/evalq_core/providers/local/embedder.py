"""Embeddings computed on the worker."""

from collections.abc import Sequence

import numpy as np

from evalq_core.errors import CaseFailed, RunBlocked
from evalq_core.jsontext import digest
from evalq_core.providers.call_context import CallContext
from evalq_core.providers.embeddings.base import Embedding
from evalq_core.providers.local.batching import Batcher
from evalq_core.providers.local.files import ModelFiles, model_files
from evalq_core.providers.local.network import Floats, Network
from evalq_core.providers.local.once import Once
from evalq_core.providers.local.pooling import pooling_of
from evalq_core.providers.local.tokenizer import Tokens, tokenizer_of
from evalq_core.spec.model import ModelSpec

# Raise it when the same files and text would give another vector.
_CACHE_VERSION = 2


class LocalEmbedder:
    """A local embedder of unit vectors. The first text not in the cache loads the weights."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def load(self) -> None:
        _encoder_of(model_files(self.spec))

    def embed(self, texts: Sequence[str], call_context: CallContext) -> list[Embedding]:
        files = model_files(self.spec)
        keys = {
            text: digest(["local embedding", _CACHE_VERSION, files.identity, text])
            for text in texts
        }
        stored = call_context.recall(list(keys.values()))
        found = {
            text: Embedding.from_bytes(stored[key]) for text, key in keys.items() if key in stored
        }
        if missing := [text for text in keys if text not in found]:
            for text, embedding in zip(
                missing, self._compute(files, missing, call_context), strict=True
            ):
                call_context.remember(keys[text], embedding.to_bytes())
                found[text] = embedding
        return [found[text] for text in texts]

    def _compute(
        self, files: ModelFiles, texts: list[str], call_context: CallContext
    ) -> list[Embedding]:
        call_context.check()
        batcher = _encoder_of(files).batcher
        split = [tokenizer_of(files).pieces(text) for text in texts]
        if not all(pieces[0] for pieces in split):
            raise CaseFailed(f"{self.spec.model} finds no token in the text.")
        vectors = iter(batcher.run([piece for pieces in split for piece in pieces], call_context))
        return [self._pool([next(vectors) for _ in pieces]) for pieces in split]

    def _pool(self, pieces: list[Floats]) -> Embedding:
        """The pieces are about as long as each other, so they weigh the same."""
        if len(pieces) == 1:
            return Embedding(self._unit(pieces[0]), 1)
        total = np.sum([self._unit(piece) for piece in pieces], axis=0)
        return Embedding(self._unit(total), len(pieces))

    def _unit(self, vector: Floats) -> Floats:
        length = float(np.linalg.norm(vector))
        if not 0 < length < float("inf"):
            raise CaseFailed(f"{self.spec.model} gave a zero or non-finite embedding.")
        return vector / np.float32(length)


class _Encoder:
    def __init__(self, files: ModelFiles) -> None:
        self._network = Network(files, ("sentence_embedding", "last_hidden_state"))
        sample = self._network.try_on(tokenizer_of(files).pieces("a")[0])
        if sample.ndim == 2 and "embed" in self._network.output:
            self._pooling = None
        elif sample.ndim == 3 and self._network.output != "logits":
            self._pooling = pooling_of(files)
        else:
            raise RunBlocked(
                f"{files.folder} is not an embedding model: its output `{self._network.output}` "
                "holds no token or sentence embeddings. Try local/Xenova/all-MiniLM-L6-v2."
            )
        self.batcher = Batcher(self._encode)

    def _encode(self, batch: Sequence[Tokens]) -> list[Floats]:
        rows = self._network.run(batch)
        if self._pooling is None:
            return list(rows)
        return [self._pooling(row[: len(tokens)]) for row, tokens in zip(rows, batch, strict=True)]


_encoder_of = Once(_Encoder)
