"""The interface of a target."""

from typing import Protocol

from evalq_core.cases.case import Answer, Case
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.spec.model import ModelSpec


class Target(Protocol):
    """What answers cases. Threads share it, and it raises the errors of `evalq_core.errors`."""

    @property
    def version(self) -> str | None:
        """The hash of a Python target's source."""

    def answer(self, case: Case, call_context: CallContext) -> Answer: ...

    def estimate(self, case: Case) -> list[tuple[ModelSpec, Usage]]:
        """The provider calls that `answer` would probably make, for a dry run."""
