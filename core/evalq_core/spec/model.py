"""A model, and how to reach it."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from evalq_core.spec.address import check_address
from evalq_core.spec.base import Spec

LOCAL_PREFIX = "local/"
MAX_TIMEOUT = 86_400
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*|[a-z_]+")


class Price(Spec):
    """A price in US dollars per million tokens. Cached tokens default to the input price."""

    input: float = Field(ge=0)
    output: float = Field(default=0, ge=0)
    cache_read: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)


class RateLimit(Spec):
    requests_per_minute: float | None = Field(default=None, gt=0)
    tokens_per_minute: float | None = Field(default=None, gt=0)


class ModelSpec(Spec):
    """A model's settings. They are stored, so they name the key's variable, never the key."""

    model: str = Field(min_length=1)
    base_url: Annotated[str, AfterValidator(check_address)] | None = None
    api_key_env: str | None = None
    api: Literal["auto", "responses", "chat"] = "auto"
    timeout: float = Field(default=120, gt=0, le=MAX_TIMEOUT)
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_output_tokens: int | None = Field(default=None, gt=0)
    reasoning_effort: str | None = None
    service_tier: str | None = None
    context_tokens: int | None = Field(default=None, gt=0)
    price: Price | None = None
    rate_limit: RateLimit | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @field_validator("api_key_env")
    @classmethod
    def _refuse_the_key_itself(cls, name: str | None) -> str | None:
        if name is not None and not _VARIABLE.fullmatch(name):
            raise ValueError(
                "must be the name of an environment variable, such as MISTRAL_API_KEY, and not "
                "the key itself."
            )
        return name

    @property
    def is_local(self) -> bool:
        return self.model.startswith(LOCAL_PREFIX)
