"""A tool that a model target may call."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, JsonValue, model_validator

from evalq_core.spec.base import Spec


class Tool(Spec):
    """A function's description. `parameters` is the JSON schema of its arguments."""

    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, JsonValue] = Field(default={"type": "object", "properties": {}})
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_each_providers_form(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        fields = dict(value)
        if fields.pop("type", "function") not in ("function", "custom"):
            raise ValueError("must be a function. Give a provider's own tools under `request`.")
        if isinstance(fields.get("function"), Mapping):
            fields |= fields.pop("function")
        if "input_schema" in fields and "parameters" not in fields:
            fields["parameters"] = fields.pop("input_schema")
        return fields
