"""Checks a local model before a run spends anything."""

from typing import Literal

from evalq_core.errors import InputError, RunBlocked
from evalq_core.providers.local.files import model_files
from evalq_core.spec.model import ModelSpec


def check_model(spec: ModelSpec, kind: Literal["embedder", "nli"] | None = None) -> None:
    """Raises InputError unless the model's files are at hand, downloading them if need be.

    Given the kind, it also loads the model and checks that it can do that job.
    """
    try:
        model_files(spec)
        if kind == "embedder":
            from evalq_core.providers.local.embedder import LocalEmbedder

            LocalEmbedder(spec).load()
        elif kind == "nli":
            from evalq_core.providers.local.nli import NliModel

            NliModel(spec).load()
    except RunBlocked as error:
        raise InputError(str(error)) from None
