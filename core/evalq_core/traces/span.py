"""A span, cut down to what a case is made of."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Span:
    """Times are seconds since 1970. `is_root` marks where the trace enters its service."""

    trace_id: str
    span_id: str
    parent_id: str
    service: str
    is_root: bool
    started_at: float
    ended_at: float
    failed: bool
    dropped_attributes: int
    attributes: dict[str, Any]

    def first(self, *names: str) -> Any:
        """The first of these attributes that the span has."""
        return next((v for name in names if (v := self.attributes.get(name)) is not None), None)
