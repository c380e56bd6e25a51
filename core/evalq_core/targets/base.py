"""What every target is."""

from dataclasses import dataclass
from typing import Protocol

from evalq_core.cases.case import Case
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.spec.model import ModelSpec


@dataclass(frozen=True, slots=True)
class Generation:
    """`context` is None unless the target returned one. `latency` is the good attempt's alone.

    `cut_off` marks an answer that the model did not finish. `metered` is false when the target
    reported no usage, which puts it outside the run's cost.
    """

    text: str
    latency: float
    context: list[str] | None = None
    cut_off: bool = False
    metered: bool = True


class Target(Protocol):
    """Shared by a worker's threads. A failure is raised, as one of `evalq_core.errors`."""

    @property
    def version(self) -> str | None:
        """The hash of a Python target's source."""

    def answer(self, case: Case, call_context: CallContext) -> Generation: ...

    def estimate(self, case: Case) -> list[tuple[ModelSpec, Usage]]:
        """The provider calls that `answer` would probably make, for a dry run."""
