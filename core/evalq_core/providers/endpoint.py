"""Where a model is served, and which key may be sent there. Nothing here imports the SDK."""

import os
import re
from dataclasses import dataclass, field

from evalq_core.errors import InputError
from evalq_core.spec.address import check_address, is_loopback
from evalq_core.spec.model import ModelSpec

OPENAI_URL = "https://api.openai.com/v1"
DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_SENDABLE_KEY = re.compile(r"[!-~]+")


@dataclass(frozen=True, slots=True)
class Endpoint:
    """`key_variable` is None when no key is meant for this address.

    `ambient` is true where the SDK's own variables apply: organisation, project, custom headers.
    """

    base_url: str
    key_variable: str | None
    ambient: bool
    key: str = field(repr=False)

    @property
    def secrets(self) -> list[str]:
        """What must be scrubbed from anything that the provider says."""
        values = [value.rpartition(" ")[2] for value in custom_headers().values()]
        return [self.key, *(value for value in values if len(value) >= 8)]

    def problem(self) -> str | None:
        """Why no request can be sent from this process, with the fix."""
        try:
            check_address(self.base_url)
        except ValueError as error:
            return f"OPENAI_BASE_URL {error}"
        if self.key and not _SENDABLE_KEY.fullmatch(self.key):
            return f"{self.key_variable} holds a space or a character that no key has. Set it anew."
        if self.key or self.key_variable is None:
            return None
        if self.ambient and (is_loopback(self.base_url) or _has_authorization_header()):
            return None
        return (
            f"{self.key_variable} is not set, and {self.base_url} needs a key. Set it in the "
            "environment or in a .env file, wherever the calls are made."
        )


def base_url_of(spec: ModelSpec) -> str:
    return spec.base_url.rstrip("/") if spec.base_url else _default_url()


def endpoint_of(spec: ModelSpec) -> Endpoint:
    default_url = _default_url()
    base_url = spec.base_url.rstrip("/") if spec.base_url else default_url
    variable = spec.api_key_env or (DEFAULT_KEY_VARIABLE if base_url == default_url else None)
    ambient = base_url == default_url and variable == DEFAULT_KEY_VARIABLE
    key = os.environ.get(variable, "").strip() if variable else ""
    return Endpoint(base_url, variable, ambient, key)


def check_key(spec: ModelSpec) -> None:
    """Raises InputError if this process lacks the key that calls to the model need."""
    if not spec.is_local and (problem := endpoint_of(spec).problem()):
        raise InputError(f"Cannot call {spec.model}: {problem}")


def custom_headers() -> dict[str, str]:
    """The headers that the SDK takes from the environment, and would send to any address."""
    lines = (
        line.partition(":") for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    )
    return {name.strip(): value.strip() for name, colon, value in lines if colon}


def _has_authorization_header() -> bool:
    return any(name.lower() == "authorization" for name in custom_headers())


def _default_url() -> str:
    return os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/") or OPENAI_URL
