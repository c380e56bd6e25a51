"""Natural language inference on the worker: does a premise support a statement, or deny it?"""

import struct
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

from evalq_core.errors import CaseFailed, RunBlocked
from evalq_core.jsontext import digest
from evalq_core.providers.call_context import CallContext
from evalq_core.providers.local.batching import Batcher
from evalq_core.providers.local.files import ModelFiles, model_files
from evalq_core.providers.local.network import Floats, Network
from evalq_core.providers.local.once import Once
from evalq_core.providers.local.tokenizer import tokenizer_of
from evalq_core.spec.benchmark import DEFAULT_NLI
from evalq_core.spec.model import ModelSpec

# Raise it when the same files and texts would give other probabilities.
_CACHE_VERSION = 1
_STORED = struct.Struct("<2d")
_LABEL_STEMS = ("entail", "neutral", "contradict")


@dataclass(frozen=True, slots=True)
class Inference:
    """An NLI model's probabilities. What remains is that the premise says neither."""

    entailment: float
    contradiction: float


class NliModel:
    """A local NLI model. The weights are loaded by the first pair that is not in the cache."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def load(self) -> None:
        _classifier_of(self._files)

    @property
    def room(self) -> int:
        """How many tokens a premise and a statement may have between them."""
        return tokenizer_of(self._files).pair_room

    def count(self, text: str) -> int:
        return tokenizer_of(self._files).count(text)

    def infer(self, pairs: Sequence[tuple[str, str]], call_context: CallContext) -> list[Inference]:
        """Classifies each (premise, statement). A pair that does not fit is refused, never cut."""
        identity = self._files.identity
        keys = {pair: digest(["local nli", _CACHE_VERSION, identity, *pair]) for pair in pairs}
        stored = call_context.recall(list(keys.values()))
        found = {
            pair: Inference(*_STORED.unpack(stored[key]))
            for pair, key in keys.items()
            if key in stored
        }
        if missing := [pair for pair in keys if pair not in found]:
            for pair, inference in zip(missing, self._compute(missing, call_context), strict=True):
                call_context.remember(keys[pair], _STORED.pack(*astuple(inference)))
                found[pair] = inference
        return [found[pair] for pair in pairs]

    @cached_property
    def _files(self) -> ModelFiles:
        return model_files(self.spec)

    def _compute(self, pairs: list[tuple[str, str]], call_context: CallContext) -> list[Inference]:
        call_context.check()
        classifier, tokenizer = _classifier_of(self._files), tokenizer_of(self._files)
        inputs = [tokenizer.pair(*pair) for pair in pairs]
        if (longest := max(map(len, inputs))) > tokenizer.limit:
            raise CaseFailed(f"{self.spec.model} reads {tokenizer.limit} tokens, not {longest}.")
        rows = classifier.batcher.run(inputs, call_context)
        if not np.isfinite(rows).all():
            raise CaseFailed(f"{self.spec.model} gave a non-finite probability.")
        return [classifier.read(logits) for logits in rows]


class _Classifier:
    def __init__(self, files: ModelFiles) -> None:
        self._entailment, _, self._contradiction = _label_columns(files)
        network = Network(files, ("logits",))
        if network.try_on(tokenizer_of(files).pair("a", "a")).shape != (1, len(_LABEL_STEMS)):
            raise RunBlocked(
                f"{files.weights} does not give one score for each label. Export the model "
                "again, with --task text-classification."
            )
        self.batcher = Batcher(lambda batch: list(network.run(batch)))

    def read(self, logits: Floats) -> Inference:
        odds = np.exp(logits.astype(np.float64) - logits.max())
        shares = odds / odds.sum()
        return Inference(float(shares[self._entailment]), float(shares[self._contradiction]))


_classifier_of = Once(_Classifier)


def _label_columns(files: ModelFiles) -> list[int]:
    """Models order their labels differently, and a guess would invert every score."""
    labels = files.read("config.json").get("id2label")
    labels = labels if isinstance(labels, dict) else {}
    names = [str(labels.get(str(column))).lower() for column in range(len(labels))]
    columns = [
        [column for column, name in enumerate(names) if name.startswith(stem)]
        for stem in _LABEL_STEMS
    ]
    if len(names) == len(_LABEL_STEMS) and all(columns):
        return [column for (column,) in columns]
    listed = ", ".join(names[:5]) or "none"
    why = " Two labels cannot tell a contradiction from silence." if len(names) == 2 else ""
    raise RunBlocked(
        f"{files.folder} is not a three-way NLI model: `id2label` in its config.json must name "
        f"entailment, neutral and contradiction, and names {listed}.{why} Try {DEFAULT_NLI}."
    )
