"""The openai SDK's client for an endpoint, shared by every thread. Import it only to call."""

import threading
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl

import httpx2
import openai

from evalq_core.errors import NoReply, TransientError
from evalq_core.jsontext import to_json
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.openai.endpoint import custom_headers
from evalq_core.providers.scrub import excerpt
from evalq_core.tags import new_tag
from evalq_core.transport import http_client

_MAX_REPLY_BYTES = 256 * 2**20
_building = threading.Lock()


class OpenAIClient:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        base_url, _, query = endpoint.base_url.partition("?")
        self._root = base_url.rstrip("/")
        key = endpoint.key or "no-key"
        self._sdk = openai.OpenAI(
            api_key=key,
            base_url=base_url,
            default_query=dict(parse_qsl(query)),
            default_headers=None if endpoint.ambient else _only_this_key(key),
            timeout=timeout,
            max_retries=0,
            http_client=http_client(base_url, timeout, _MAX_REPLY_BYTES),
        )
        if not endpoint.ambient:
            self._sdk.organization = self._sdk.project = self._sdk.admin_api_key = None

    def post(self, path: str, body: dict[str, Any]) -> httpx2.Response:
        # Bytes, a whole address and a ready key spare the SDK a fifth of its work.
        content = to_json(body).encode()
        try:
            return self._sdk.post(
                self._root + path,
                content=content,
                cast_to=httpx2.Response,
                options={"idempotency_key": new_tag()},
            )
        except openai.APIError as error:
            return self._reply_in(error)

    def get(self, path: str) -> httpx2.Response:
        try:
            return self._sdk.get(path, cast_to=httpx2.Response)
        except openai.APIError as error:
            return self._reply_in(error)

    def _reply_in(self, error: openai.APIError) -> httpx2.Response:
        if isinstance(error, openai.APIStatusError):
            return error.response
        url = self._endpoint.base_url
        unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        failure = TransientError if unsent else NoReply
        if isinstance(error, openai.APITimeoutError):
            raise failure(f"{url} timed out after {self._timeout:g} s.") from None
        cause = excerpt(str(error.__cause__ or error), self._endpoint.secrets)
        raise failure(f"The connection to {url} failed: {cause}") from None


def _only_this_key(key: str) -> dict[str, Any]:
    """Cancels OPENAI_CUSTOM_HEADERS, which the SDK would send to any address."""
    others = [name for name in custom_headers() if name.lower() != "authorization"]
    return {**dict.fromkeys(others, openai.omit), "Authorization": f"Bearer {key}"}


_shared = lru_cache(maxsize=64)(OpenAIClient)


def client_for(endpoint: Endpoint, timeout: float) -> OpenAIClient:
    with _building:
        return _shared(endpoint, timeout)
