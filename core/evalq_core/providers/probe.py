"""Checks an endpoint and its key by listing its models, which is free."""

import difflib
from dataclasses import dataclass
from typing import Any

from evalq_core.errors import TransientError
from evalq_core.providers.endpoint import endpoint_of
from evalq_core.providers.faults import Fault
from evalq_core.spec.model import ModelSpec

_TIMEOUT = 10.0


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """`ok` is None when the server answered, but its answer settles nothing."""

    ok: bool | None
    message: str


def probe(spec: ModelSpec) -> Diagnosis:
    """Says what is wrong and the fix. A free call cannot tell whether the account has credit."""
    if spec.is_local:
        return Diagnosis(True, f"{spec.model} runs on the worker, and needs no key.")
    endpoint = endpoint_of(spec)
    if problem := endpoint.problem():
        return Diagnosis(False, problem)

    from evalq_core.providers.client import client_for

    url = endpoint.base_url
    try:
        response = client_for(endpoint, min(spec.timeout, _TIMEOUT)).get("/models")
    except TransientError as failure:
        cause = str(failure).rstrip(".")
        return Diagnosis(False, f"{cause}. Check the server, and `base_url` or OPENAI_BASE_URL.")
    if not response.is_success:
        fault = Fault.read(response.status_code, response.text, response.headers, endpoint.secrets)
        if fault.is_no_route:
            return Diagnosis(None, f"{url} lists no models. Most addresses end in /v1: does yours?")
        return Diagnosis(False, str(fault.error(spec.model, endpoint)))
    try:
        names = _names(response.json())
    except (ValueError, KeyError, TypeError):
        return Diagnosis(
            False, f"{url} is not an API's address. Fix `base_url` or OPENAI_BASE_URL."
        )
    if spec.model in names:
        return Diagnosis(True, f"{url} serves {spec.model}.")
    close = difflib.get_close_matches(spec.model, names, n=1)
    hint = f"Did you mean {close[0]}?" if close else "Check the name, unless the server takes any."
    return Diagnosis(None, f"{url} answers, but does not list {spec.model}. {hint}")


def _names(body: Any) -> list[str]:
    models = body if isinstance(body, list) else body["data"]
    return [str(model["id"]).removeprefix("models/").removesuffix(":latest") for model in models]
