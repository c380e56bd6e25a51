"""One row of a dataset, and the answer that is scored against it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self, TypedDict

from evalq_core.jsontext import digest


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Case:
    """One row of a dataset. A field is None when the dataset gives nothing for it."""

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
        """A hash of the input and the expected answers. Runs pair only where it is the same."""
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
class Timing:
    """The seconds that an answer took, in the attempt that succeeded."""

    latency: float


@dataclass(frozen=True, slots=True)
class Answer:
    """What a target answered, or what the dataset recorded as its answer.

    A metric gets the target's `context`, or else the case's own. None means that there is none to
    check against, and [] that retrieval found nothing. `cut_off` marks an answer that the model did
    not finish. `metered` is false when the target reported no usage, so its cost is not counted.
    `raw` is the reply as it was written, when reasoning was left out of `text`.
    """

    text: str
    context: list[str] | None = None
    _: KW_ONLY
    messages: Sequence[Mapping[str, Any]] = ()
    documents: Sequence[Mapping[str, Any]] | None = None
    timing: Timing | None = None
    cut_off: bool = False
    metered: bool = True
    raw: str | None = None

    @property
    def is_only_reasoning(self) -> bool:
        return self.raw is not None and not self.text

    @property
    def latency(self) -> float | None:
        return self.timing.latency if self.timing else None
