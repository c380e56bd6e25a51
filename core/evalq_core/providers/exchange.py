"""One request to a provider, inside a permit of the call context."""

import json
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evalq_core.errors import NoReply, RunBlocked, TransientError
from evalq_core.providers.call_context import Permit
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.faults import Fault
from evalq_core.providers.scrub import excerpt

if TYPE_CHECKING:
    from evalq_core.providers.client import Client


@dataclass(frozen=True, slots=True)
class Reply:
    """A JSON object that came with a 2xx. Nothing else about it has been checked."""

    body: dict[str, Any]
    latency: float


def prepare(endpoint: Endpoint, timeout: float) -> None:
    """Raises RunBlocked, before a permit is taken, if this process cannot call the endpoint.

    Loading the SDK takes a second, and permits that were paced meanwhile would go out as a burst.
    """
    if problem := endpoint.problem():
        raise RunBlocked(problem)
    _client(endpoint, timeout)


def attempt(
    endpoint: Endpoint, path: str, body: dict[str, Any], permit: Permit, timeout: float
) -> Reply | Fault | None:
    """None means that the provider said to slow down, and that a new permit is needed."""
    client = _client(endpoint, timeout)
    started = time.perf_counter()
    try:
        response = client.post(path, body)
    except NoReply:
        permit.unanswered()
        raise
    latency = time.perf_counter() - started
    status = response.status_code
    reply = _json_object(response.content) if response.is_success else None
    if reply is not None and (status := _status_within(reply)) == 200:
        permit.accepted(response.headers)
        return Reply(reply, latency)
    if 200 <= status < 300:
        permit.accepted(response.headers)
        page = excerpt(response.text, endpoint.secrets, limit=120)
        raise TransientError(
            f"{endpoint.base_url} sent no JSON. Is it the API's address? It said: {page}"
        )
    fault = Fault.read(status, response.text, response.headers, endpoint.secrets)
    if fault.is_rate_limit:
        permit.refused(response.headers, fault.retry_after)
        return None
    permit.accepted(response.headers)
    return fault


def _client(endpoint: Endpoint, timeout: float) -> "Client":
    from evalq_core.providers.client import client_for

    return client_for(endpoint, timeout)


def _json_object(content: bytes) -> dict[str, Any] | None:
    try:
        # A local server may cut its reply in the middle of a character.
        value = json.loads(content.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _status_within(body: dict[str, Any]) -> int:
    """Gateways that have already sent a 200 put the real status in the body."""
    error = body.get("error")
    if not error or any(body.get(key) for key in ("usage", "status", "choices")):
        return 200
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and code >= 400 else 502
