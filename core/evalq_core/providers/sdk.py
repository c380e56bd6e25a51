"""What the clients over providers' SDKs share. Import it only to call."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any, cast
from urllib.parse import parse_qsl

import httpx2

from evalq_core.errors import NoReply, TransientError
from evalq_core.jsontext import to_json
from evalq_core.providers.catalog import Provider
from evalq_core.providers.endpoint import Endpoint, custom_headers
from evalq_core.providers.scrub import excerpt
from evalq_core.tags import new_tag
from evalq_core.transport import http_client

MAX_REPLY_BYTES = 256 * 2**20
_building = threading.Lock()


class SdkClient:
    """An endpoint's client, shared by every thread. The SDKs have the same shape."""

    package: ModuleType
    maker: Provider  # Whose variables the SDK reads by itself.

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._key = endpoint.key or "no-key"
        self._is_ambient = endpoint.ambient and endpoint.provider is self.maker
        base_url, _, query = endpoint.base_url.partition("?")
        self._root = base_url.rstrip("/")
        headers = self._headers()
        # The SDK lets only a request itself go without Authorization.
        self._omitted = {
            name: value for name, value in headers.items() if not isinstance(value, str)
        }
        self._http = http_client(base_url, timeout, MAX_REPLY_BYTES)
        self._sdk = self._build(
            base_url=base_url,
            default_query=dict(parse_qsl(query)),
            default_headers=headers,
            timeout=timeout,
            max_retries=0,
            http_client=self._http,
        )
        self._templates: dict[str, httpx2.Request] = {}
        self._build_request = self._sdk._build_request
        self._sdk._build_request = self._request_for

    def post(self, path: str, body: dict[str, Any]) -> httpx2.Response:
        # Bytes, a whole address and ready options spare the SDK a quarter of its work.
        options = {"timeout": self._timeout, "max_retries": 0, "params": {}}
        return self._send(
            self._sdk.post,
            path,
            content=to_json(body).encode(),
            options=options | {"idempotency_key": new_tag(), "headers": self._omitted},
            stream=body.get("stream") is True,
        )

    def get(self, path: str) -> httpx2.Response:
        response = self._send(self._sdk.get, path, options={"headers": self._omitted})
        if response.status_code != 401 or not self._endpoint.key:
            return response
        # Anthropic takes a Bearer key for a completion, but not for its list of models.
        headers = {
            "Authorization": self.package.omit,
            "X-Api-Key": self._key,
            "anthropic-version": "2023-06-01",
        }
        again = self._send(self._sdk.get, path, options={"headers": headers})
        return again if again.is_success else response

    @contextmanager
    def reading(self, response: httpx2.Response) -> Iterator[None]:
        try:
            with closing(response):
                yield
        except (self.package.APIError, httpx2.HTTPError) as error:
            raise self._failure(error) from None

    def _build(self, **settings: Any) -> Any:
        raise NotImplementedError

    def _request_for(self, options: Any, **more: Any) -> Any:
        """The SDK's request. It builds the first to each address, and later ones are copies.

        Only their bodies and cookies differ, and building one is a third of a call's work.
        """
        if options.content is None or self._sdk._idempotency_header:
            return self._build_request(options, **more)
        if (first := self._templates.get(options.url)) is None:
            first = self._build_request(options, **more)
            if "cookie" not in map(str.lower, self._sdk.default_headers):
                first.headers.pop("cookie", None)  # It is the server's, which changes.
            self._templates[options.url] = first
        request = httpx2.Request(
            first.method,
            first.url,
            headers=first.headers,
            cookies=self._http.cookies,
            stream=httpx2.ByteStream(options.content),
            extensions=first.extensions,
        )
        request.headers["Content-Length"] = str(len(options.content))
        return request

    def _key_headers(self) -> Mapping[str, Any]:
        return {"Authorization": f"Bearer {self._key}"}

    def _headers(self) -> dict[str, Any]:
        """The key, then the SDK's custom headers where they belong, then the model's own."""
        custom = custom_headers(self.maker)
        cancelled = dict.fromkeys(custom, self.package.omit)
        layers = (cancelled, self._key_headers(), custom if self._is_ambient else {})
        pairs = [*(pair for layer in layers for pair in layer.items()), *self._endpoint.headers]
        last = {name.lower(): value for name, value in pairs}
        return {name: last[name.lower()] for name, _ in pairs}

    def _send(self, method: Callable[..., Any], path: str, **arguments: Any) -> httpx2.Response:
        try:
            response = method(self._root + path, cast_to=httpx2.Response, **arguments)
        except self.package.APIStatusError as error:
            response = error.response
        except (self.package.APIError, httpx2.HTTPError) as error:
            raise self._failure(error) from None
        return cast("httpx2.Response", response)

    def _failure(self, error: BaseException) -> TransientError:
        url, cause = self._endpoint.base_url, error.__cause__ or error
        unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
        failure = TransientError if unsent else NoReply
        if isinstance(error, self.package.APITimeoutError | httpx2.TimeoutException):
            return failure(f"{url} timed out after {self._timeout:g} s.")
        said = excerpt(str(cause), self._endpoint.secrets)
        return failure(f"The connection to {url} failed: {said}")


@lru_cache(maxsize=64)
def _shared(
    kind: Callable[[Endpoint, float], SdkClient], endpoint: Endpoint, timeout: float
) -> SdkClient:
    return kind(endpoint, timeout)


def client_for(
    kind: Callable[[Endpoint, float], SdkClient], endpoint: Endpoint, timeout: float
) -> SdkClient:
    with _building:
        return _shared(kind, endpoint, timeout)
