"""One request to a provider, inside a permit of the call context."""

import json
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from evalq_core.errors import NoReply, RunBlocked, TransientError
from evalq_core.jsontext import to_json
from evalq_core.providers.api import Api, Body, Request
from evalq_core.providers.call_context import Permit
from evalq_core.providers.faults import Fault
from evalq_core.providers.scrub import excerpt
from evalq_core.providers.streams.events import CutShort, is_stream, read_events
from evalq_core.providers.streams.fold import ApiFold, fold_reply

if TYPE_CHECKING:
    from httpx2 import Response

_LONGEST_RETRY_AFTER = 300


@dataclass(frozen=True, slots=True)
class Reply:
    """A JSON object that came with a 2xx. Nothing else about it has been checked."""

    body: Body
    latency: float
    first_token: float | None = None


def prepare(api: Api) -> None:
    """Loads the SDK, or raises RunBlocked if this process cannot call the endpoint.

    Loading takes a second, and permits that were paced meanwhile would go out as a burst.
    """
    if problem := api.endpoint.problem():
        raise RunBlocked(problem)
    api.client(api.spec.timeout)


def attempt(
    api: Api, request: Request, permit: Permit, fold: ApiFold | None = None
) -> Reply | Fault | None:
    """Sends the request. None means a rate limit or an adapted request: send again."""
    client = api.client(api.spec.timeout)
    started, first_token = time.perf_counter(), None
    try:
        response = client.post(*request)
        with client.reading(response):
            if fold is not None and is_stream(response):
                folded = fold_reply(fold, read_events(response))
                first_token = folded.first_token_at and folded.first_token_at - started
                response = _with_body(response, folded.body)
            response.read()
    except CutShort:
        permit.unanswered()
        raise NoReply(f"The stream of {api.spec.model} ended before its reply did.") from None
    except NoReply:
        permit.unanswered()
        raise
    latency = time.perf_counter() - started
    body = _json_object(response.content) if response.is_success else None
    fault, limits = api.fault(response, body), api.limits(response.headers)
    if fault and first_token is not None:
        permit.unanswered()  # What came before the error may be billed.
        return fault
    if fault and fault.kind == "rate_limit":
        if (fault.retry_after or 0) > _LONGEST_RETRY_AFTER:
            return replace(fault, kind="quota")
        permit.refused(limits, fault.retry_after)
        return None
    permit.accepted(limits)
    if fault:
        permit.rejected()
        return None if api.adapt(request, fault) else fault
    if body is None:
        page = excerpt(response.text, api.endpoint.secrets, limit=120)
        raise TransientError(
            f"{api.endpoint.base_url} sent no JSON. Is it the API's address? It said: {page}"
        )
    return Reply(body, latency, first_token)


def _with_body(response: "Response", body: Body) -> "Response":
    return type(response)(200, headers=response.headers.raw, content=to_json(body).encode())


def _json_object(content: bytes) -> Body | None:
    try:
        # A local server may cut its reply in the middle of a character.
        value = json.loads(content.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
