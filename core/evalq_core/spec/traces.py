"""A dataset that is read from the traces that the server has received."""

from pydantic import Field, field_validator

from evalq_core.spec.base import Spec
from evalq_core.wording import seconds_in


class TraceQuery(Spec):
    """The traces of the service `traces` that ended within `since`, or a `sample` of them."""

    traces: str = Field(min_length=1, max_length=200)
    since: str = "24h"
    sample: int | None = Field(default=None, ge=1)
    seed: int = 0

    @field_validator("since")
    @classmethod
    def _check_age(cls, since: str) -> str:
        seconds_in(since)
        return since
