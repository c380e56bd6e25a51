"""What every form of stream shares: its events are folded into the reply that they spell."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from evalq_core.providers.streams.events import DONE, CutShort, Event

Fields = dict[str, Any]


class Fold(ABC):
    """One model's reply, gathered from its events. Any field of an event may be anything."""

    def __init__(self) -> None:
        self.is_whole = False
        self.first_token_at: float | None = None
        self.finish_reason: Any = None
        self.model: Any = None
        self.usage: Fields = {}

    @staticmethod
    @abstractmethod
    def knows(fields: Fields) -> bool:
        """Whether this event can only be of this form."""

    @abstractmethod
    def is_followed_by(self, fields: Fields) -> bool:
        """Whether this event, after a whole reply, begins another, as in an agent's stream."""

    @abstractmethod
    def _add(self, fields: Fields) -> object:
        """Takes an event in. The result is true if it held text or part of a tool call."""

    @property
    @abstractmethod
    def text(self) -> str: ...

    @property
    @abstractmethod
    def messages(self) -> list[Fields]:
        """The reply with its tool calls, in a form that `cases.messages` reads."""

    def add(self, event: Event) -> None:
        if event.data == DONE:
            self._done()
        elif self._add(event.fields) and self.first_token_at is None:
            self.first_token_at = event.at

    def _done(self) -> None:
        """Hears `[DONE]`, which makes a reply whole only in the forms that end with it."""
        return


class ApiFold(Fold):
    """A form that an adapter asks for."""

    @property
    @abstractmethod
    def body(self) -> Fields:
        """The reply as the API would have sent it without streaming."""


@dataclass(frozen=True, slots=True)
class Folded:
    """A provider's streamed reply, or its error, as the body of one that was not streamed."""

    body: Fields
    first_token_at: float | None


def fold_reply(fold: ApiFold, events: Iterable[Event]) -> Folded:
    """Raises CutShort if the events end before the reply does."""
    for event in events:
        fold.add(event)  # An error may come with the usage.
        if error := event.error:
            return Folded({"type": "error", "error": error}, fold.first_token_at)
    if not fold.is_whole:
        raise CutShort
    return Folded(fold.body, fold.first_token_at)


def text_in(value: Any) -> str:
    return value if isinstance(value, str) else ""
