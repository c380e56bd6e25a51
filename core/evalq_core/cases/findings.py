"""What reading a dataset showed, and the readings that depend on the run that uses it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from evalq_core.cases import fields, known_shapes
from evalq_core.cases.case import Case
from evalq_core.cases.choices import Numbering, options_of
from evalq_core.cases.source import quoted
from evalq_core.cases.values import as_text

_WORDS = {"expected": "expected answer", "output": "recorded answer"}
_ANSWERS = ("expected", "output")


@dataclass
class Findings:
    """What the rows showed of a dataset as a whole.

    `readings` say which inputs, expected answers or passages were not taken as they stand.
    `wrappers` has the path to the text, for each field that holds objects such as {"answer": …}.
    `json_texts` has a warning for each field in which an object or a list stays JSON text.
    `answer_column` is a column named `answer` in a file that has no expected answers.
    """

    readings: dict[str, None] = field(default_factory=dict)
    wrappers: dict[str, str] = field(default_factory=dict)
    json_texts: dict[str, str] = field(default_factory=dict)
    answer_column: str | None = None
    numbering: Numbering = field(default_factory=Numbering)

    def took(self, name: str, path: str) -> str:
        """Records where a field was taken from, and returns the warning that says so."""
        reading = f"the {_WORDS.get(name, name)} is read from {quoted(path)}"
        if name != "output":
            self.readings[reading] = None
        return f"{reading}. To choose another column, give --column {name}=NAME."

    def see_object(self, name: str, column: str, value: Any, place: str, may_open: bool) -> None:
        if name in _ANSWERS and may_open and (inner := known_shapes.answer_in(value)):
            self.wrappers.setdefault(name, column + inner.path)
        elif name not in self.json_texts:
            kind = "an object" if isinstance(value, dict) else "a list"
            part = f".{next(iter(value), 'KEY')}" if isinstance(value, dict) else "[0]"
            path = f"{column}{'[*]' * (name == 'context')}{part}"
            self.json_texts[name] = (
                f"{place}{quoted(column)} holds {kind}, which is read as JSON text. To use a part "
                f"of it, give a path such as --column {quoted(f'{name}={path}')}."
            )

    def json_warnings(self, wants_json: bool) -> Iterator[str]:
        for name, warning in self.json_texts.items():
            if not (wants_json and name in _ANSWERS):
                yield warning

    def opened(self, case: Case) -> Case:
        """The case with the text of each wrapped answer in place of its JSON."""
        texts: dict[str, Any] = {
            name: as_text(inner.value)
            for name in self.wrappers
            if (inner := known_shapes.answer_in(known_shapes.unspelt(getattr(case, name))))
        }
        return replace(case, **texts)

    def answered(self, case: Case) -> Case:
        """The case with its `answer` as the expected one, if the shape shows that it is."""
        if case.expected is not None or case.output is None:
            return case
        # Lettered columns are known as options by an answer that names one.
        has_options = bool(options_of(replace(case, expected=case.output)))
        right = known_shapes.right_answer(case.output, has_options)
        if right is None:
            return case
        return replace(case, expected=fields.read_expected(right, from_table=False), output=None)
