"""Aggregates one case's repeats into its score for a metric."""

from collections.abc import Sequence
from math import fsum
from typing import NamedTuple

from evalq_core.store.queries.results import MetricResult, StepRow

_PRECEDENCE = ("scored", "pending", "error", "skipped")


class CaseScore(NamedTuple):
    """A case's score: the mean of its scored repeats, and the count of those that failed."""

    status: str
    value: float | None
    errors: int


def case_score(repeats: Sequence[StepRow | MetricResult]) -> CaseScore:
    """Aggregates repeats. A failed or skipped one never enters the mean."""
    statuses = [repeat.status for repeat in repeats]
    values = [repeat.value for repeat in repeats if repeat.value is not None]
    mean = fsum(values) / len(values) if values else None
    status = min(statuses, key=_PRECEDENCE.index, default="pending")
    return CaseScore(status, mean, statuses.count("error"))
