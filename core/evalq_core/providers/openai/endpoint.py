"""A model's endpoint, from its settings and the variables that the openai SDK reads."""

import os

from evalq_core.providers.endpoint import Endpoint
from evalq_core.spec.model import ModelSpec

_URL = "https://api.openai.com/v1"
_URL_VARIABLE, _KEY_VARIABLE = "OPENAI_BASE_URL", "OPENAI_API_KEY"


def openai_endpoint(spec: ModelSpec) -> Endpoint:
    default_url = os.environ.get(_URL_VARIABLE, "").strip().rstrip("/") or _URL
    base_url = spec.base_url.rstrip("/") if spec.base_url else default_url
    variable = spec.api_key_env or (_KEY_VARIABLE if base_url == default_url else None)
    ambient = base_url == default_url and variable == _KEY_VARIABLE
    key = os.environ.get(variable, "").strip() if variable else ""
    headers = custom_headers()
    values = [value.rpartition(" ")[2] for value in headers.values()]
    authorized = "authorization" in map(str.lower, headers)
    return Endpoint(
        provider="openai",
        base_url=base_url,
        url_variable=_URL_VARIABLE,
        key_variable=variable,
        key=key,
        secrets=(key, *(value for value in values if len(value) >= 8)),
        needs_key=variable is not None and not (ambient and authorized),
        is_official=base_url == _URL,
        ambient=ambient,
    )


def custom_headers() -> dict[str, str]:
    """The headers that the SDK takes from the environment, and would send to any address."""
    lines = (
        line.partition(":") for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    )
    return {name.strip(): value.strip() for name, colon, value in lines if colon}
