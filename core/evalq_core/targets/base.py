"""The interface of a target."""

from abc import ABC, abstractmethod

from evalq_core.cases.case import Answer, Case
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.spec.model import ModelSpec


class Target(ABC):
    """What answers cases. Threads share it, and it raises the errors of `evalq_core.errors`."""

    version: str | None = None  # The hash of a Python target's source.

    @abstractmethod
    def answer(self, case: Case, call_context: CallContext) -> Answer: ...

    def estimate(self, case: Case) -> list[tuple[ModelSpec, Usage]]:
        """The provider calls that `answer` would probably make, for a dry run."""
        return []
