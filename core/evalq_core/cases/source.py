"""What every reader yields, and how it reports a fault."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evalq_core.errors import InputError


class Row(NamedTuple):
    """A row and its place. With `from_table`, cells hold text only, so a list arrives spelt out."""

    place: str
    cells: Mapping[Any, Any]
    from_table: bool = False


class BadValue(Exception):
    """A fault in a value whose place is not known. The caller adds it, and raises InputError."""


@dataclass
class Source:
    """A dataset's name in messages, and the warnings about it, one of each kind.

    `mapped` has the plain names of the columns that the user mapped to fields. `readings` say
    how the reader filled cells that the file leaves empty.
    """

    name: str
    warnings: dict[str, str] = field(default_factory=dict)
    mapped: frozenset[str] = frozenset()
    readings: dict[str, None] = field(default_factory=dict)
    holds_traces: bool = False

    def locate(self, problem: str, place: str | None = None) -> str:
        return f"{self.name}, {place}: {problem}" if place else f"{self.name}: {problem}"

    def error(self, problem: str, place: str | None = None) -> InputError:
        return InputError(self.locate(problem, place))

    def cell_error(self, problem: BadValue, row: Row, column: object) -> InputError:
        return self.error(str(problem), f"{row.place}, column {quoted(column)}")

    def warn(self, problem: str, place: str | None = None) -> None:
        self.warnings.setdefault(problem, self.locate(problem, place))


def quoted(text: object) -> str:
    """A user's text, short and with no control characters, for a message."""
    whole = str(text)
    return repr(whole if len(whole) <= 60 else whole[:60] + "…")
