"""A metric as a benchmark asks for it."""

import re
from typing import Any

from pydantic import Field, field_validator

from evalq_core.jsontext import to_json
from evalq_core.spec.base import Spec

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,47}")


def safe_name(name: str) -> str:
    """Checks that a name needs no escaping as a column heading, JSON key or label."""
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name[:60]!r} cannot be a name: start with a letter, and use at most 48 "
            "ASCII letters, digits, underscores and hyphens"
        )
    return name


class MetricSpec(Spec):
    """A metric's settings: `name` keys the scores, and `kind` picks the code for the `options`.

    The kind of a user's own metric is its reference, `package.module:function`. `sample` scores
    only some cases: a share of them when below 1, and otherwise a count.
    """

    name: str
    kind: str
    options: dict[str, Any] = Field(default_factory=dict)
    sample: float | None = Field(default=None, gt=0)

    @property
    def is_custom(self) -> bool:
        return ":" in self.kind

    @field_validator("name")
    @classmethod
    def _is_safe(cls, name: str) -> str:
        # A gate's results blame the target by this name, and its own rules start so.
        if name == "target" or name.startswith("max_"):
            raise ValueError(
                "`target` and names that start with `max_` are reserved. "
                "Give the metric another `name`"
            )
        return safe_name(name)

    @field_validator("options")
    @classmethod
    def _can_be_stored(cls, options: dict[str, Any]) -> dict[str, Any]:
        try:
            to_json(options)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"options are stored with the run, so they must be plain JSON values ({error})"
            ) from None
        return options

    @field_validator("sample")
    @classmethod
    def _is_a_share_or_a_count(cls, sample: float | None) -> float | None:
        if sample is not None and sample > 1 and not sample.is_integer():
            raise ValueError("give a share below 1, such as 0.2, or a whole number of cases")
        return sample
