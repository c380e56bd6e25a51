"""What OpenAI's chat and embeddings APIs share: the client, the errors and the rate limits."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from evalq_core.providers.api import Body, Client
from evalq_core.providers.call_context import AnnouncedLimits
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.faults import Fault
from evalq_core.providers.openai.faults import read_fault, status_within
from evalq_core.providers.openai.limits import read_limits
from evalq_core.spec.model import ModelSpec

if TYPE_CHECKING:
    from httpx2 import Response


class OpenAIApi:
    def __init__(self, spec: ModelSpec, endpoint: Endpoint) -> None:
        self.spec, self.endpoint = spec, endpoint

    def client(self, timeout: float) -> Client:
        from evalq_core.providers.openai.client import OpenAIClient
        from evalq_core.providers.sdk import client_for

        return client_for(OpenAIClient, self.endpoint, timeout)

    def fault(self, response: "Response", body: Body | None) -> Fault | None:
        status = response.status_code if body is None else status_within(body)
        if 200 <= status < 300:
            return None
        return read_fault(status, response.text, response.headers, self.endpoint.secrets)

    def limits(self, headers: Mapping[str, str]) -> AnnouncedLimits:
        return read_limits(headers)
