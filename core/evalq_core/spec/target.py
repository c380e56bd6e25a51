"""The three kinds of target."""

from typing import Annotated, Any

from pydantic import BaseModel, Discriminator, Field, Tag

from evalq_core.spec.base import Spec
from evalq_core.spec.model import ModelSpec, Price

APPLICATION_CONCURRENCY = 4


class ModelTarget(ModelSpec):
    name: str | None = None
    prompt_version: str | None = None
    system: str | None = None
    template: str | None = None
    concurrency: int | None = Field(default=None, gt=0)

    @property
    def label(self) -> str:
        return self.name or self.model


class ApplicationTarget(Spec):
    """The user's own application. `price` is for the usage that it may report."""

    name: str | None = None
    prompt_version: str | None = None
    timeout: float = Field(default=60, gt=0)
    concurrency: int = Field(default=APPLICATION_CONCURRENCY, gt=0)
    price: Price | None = None


class UrlTarget(ApplicationTarget):
    url: str

    @property
    def label(self) -> str:
        return self.name or self.url


class PythonTarget(ApplicationTarget):
    python: str

    @property
    def label(self) -> str:
        return self.name or self.python


def _kind(value: Any) -> str | None:
    keys = type(value).model_fields if isinstance(value, BaseModel) else value
    if isinstance(keys, str):
        return "model"
    if not isinstance(keys, dict):
        return None
    return next((key for key in ("url", "python") if key in keys), "model")


TargetSpec = Annotated[
    Annotated[ModelTarget, Tag("model")]
    | Annotated[UrlTarget, Tag("url")]
    | Annotated[PythonTarget, Tag("python")],
    Discriminator(_kind),
]
