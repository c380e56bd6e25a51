"""A key under which slow findings about a run can be kept."""

from dataclasses import dataclass, field
from typing import Self

from evalq_core.store.schema.tables import Run


@dataclass(frozen=True, slots=True)
class Edition:
    """A cache key for a run, which changes with each new result or charge."""

    run: Run = field(compare=False)
    state: tuple[object, ...]

    @classmethod
    def of(cls, run: Run) -> Self:
        counters = run.resumes, run.tasks_done, run.spent, run.unpriced_calls
        return cls(run, (run.id, run.status, *counters))
