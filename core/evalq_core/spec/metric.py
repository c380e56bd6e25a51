"""A metric as a benchmark asks for it."""

from typing import Any

from pydantic import Field

from evalq_core.spec.base import Spec


class MetricSpec(Spec):
    """`name` keys the scores; `kind` picks the code, which checks its own `options`.

    `sample` scores only some cases: a share of them when below 1, and otherwise a count.
    """

    name: str
    kind: str
    options: dict[str, Any] = Field(default_factory=dict)
    sample: float | None = Field(default=None, gt=0)
