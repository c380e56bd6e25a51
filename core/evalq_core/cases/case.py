"""One row of a dataset, and the answer that is scored against it."""

from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from evalq_core.jsontext import digest


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Case:
    """A field is None when the dataset gives nothing for it."""

    id: str
    input: str | list[Message] | None = None
    context: list[str] | None = None
    expected: str | list[str] | None = None
    output: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def acceptable(self) -> list[str]:
        """The expected answers, as a list however many there are."""
        if self.expected is None:
            return []
        return [self.expected] if isinstance(self.expected, str) else self.expected

    @property
    def question_hash(self) -> str:
        """Two runs may be paired on a case only while this stays the same."""
        return digest([self.input, sorted(self.acceptable)])

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "input": self.input,
            "context": self.context,
            "expected": self.expected,
            "output": self.output,
            "metadata": self.metadata,
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)


@dataclass(frozen=True, slots=True)
class Answer:
    """`context` is what the target returned if it returned any, and otherwise the case's own.

    None means that there is no context to check against; [] means that retrieval found nothing.
    """

    text: str
    context: list[str] | None = None
