"""The requests and replies of the Embeddings API."""

import base64
from typing import Any

import numpy as np

from evalq_core.providers.api import BatchLimits, Body, Request
from evalq_core.providers.call_context import Usage
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.faults import Fault
from evalq_core.providers.fields import read_usage
from evalq_core.providers.merging import merged
from evalq_core.providers.openai.base import OpenAIApi
from evalq_core.providers.openai.faults import BAD_REQUEST
from evalq_core.spec.model import ModelSpec


class OpenAIEmbeddings(OpenAIApi):
    def __init__(self, spec: ModelSpec, endpoint: Endpoint) -> None:
        super().__init__(spec, endpoint)
        self.batch_limits = BatchLimits(inputs=2048, tokens=300_000)
        self._format = {"encoding_format": "base64"}

    @property
    def context_tokens(self) -> int | None:
        is_known = self.endpoint.model.startswith(("text-embedding-3-", "text-embedding-ada-"))
        return 8191 if is_known else None

    def encode(self, texts: list[str]) -> Request:
        body = {"model": self.endpoint.model, "input": texts, **self._format}
        return Request("/embeddings", merged(body, self.spec.request))

    def adapt(self, request: Request, fault: Fault) -> bool:
        words = f"{fault.param} {fault.words}"
        if fault.status in BAD_REQUEST and ("encoding_format" in words or "base64" in words):
            self._format = {}
            return "encoding_format" in request.body.keys() - self.spec.request.keys()
        return False

    def decode(self, body: Body) -> tuple[list[Any], Usage | None]:
        usage = read_usage(body.get("usage"))
        try:
            items = sorted(body["data"], key=lambda item: item.get("index") or 0)
            indexes = [item.get("index") or 0 for item in items]
            if any(indexes) and indexes != list(range(len(items))):
                raise ValueError("the indexes do not match the inputs")
            return [_vector(item["embedding"]) for item in items], usage
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError):
            return [None] if body.get("data") else [], usage


def _vector(given: Any) -> Any:
    if isinstance(given, str):
        return np.frombuffer(base64.b64decode(given), dtype="<f4")
    with np.errstate(over="ignore"):
        vector = np.array(given, dtype=np.float32)
    return vector if vector.ndim == 1 else np.zeros(0, dtype=np.float32)
