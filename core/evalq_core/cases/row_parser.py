"""From a row of any format to a case."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from evalq_core.cases import fields
from evalq_core.cases.case import Case
from evalq_core.cases.columns import NAME_THE_COLUMNS, field_of, is_unnamed, plain_name, rank_of
from evalq_core.cases.limits import MAX_COLUMNS
from evalq_core.cases.source import BadValue, Row, Source, quoted
from evalq_core.cases.values import as_text, plain

T = TypeVar("T")

_METADATA_OBJECTS = ("metadata", "additional_metadata")
_PROMPTFOO_EXPECTED = "__expected"
_ASSERTION = re.compile(r"([a-z][a-z-]*)(?:\([\d.]+\))?:\s*(.*)|(?:is|contains)-[a-z]+", re.DOTALL)
_ASSERTIONS_OF_AN_ANSWER = ("equals", "similar", "contains", "icontains", "factuality")


class RowParser:
    """Turns rows into cases. A case whose row gives no id comes back with an empty one."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._fields: dict[str, str | None] = {}
        self._output_columns: set[str] = set()
        self.answer_column: str | None = None

    def parse(self, row: Row) -> Case | None:
        """The row's case, or None for an empty row."""
        named, metadata = self._sort_cells(row)
        if not metadata and all(fields.is_blank(value) for _, value in named.values()):
            return None

        def read(field: str, reader: Callable[..., T], *options: bool) -> T:
            column, value = named.get(field, (field, None))
            try:
                return reader(value, *options)
            except BadValue as problem:
                raise self._error(row, column, problem) from None

        case = Case(
            id=read("id", fields.read_id) or "",
            input=read("input", fields.read_input, row.from_table),
            context=read("context", fields.read_context),
            expected=read("expected", fields.read_expected, row.from_table),
            output=read("output", fields.read_output),
            metadata=metadata,
        )
        if not (case.input or case.context or case.expected or case.output):
            self._refuse_hollow(row, named)
        return case

    def _refuse_hollow(self, row: Row, named: Mapping[str, Any]) -> None:
        if named.keys() - {"id"}:
            problem = "this case has no input, context, expected or output. Fill or delete it."
        else:
            found = ", ".join(quoted(column) for column in list(row.cells)[:12])
            problem = f"no column has a known name; found {found}. {NAME_THE_COLUMNS}"
        raise self._source.error(problem, row.place)

    def _sort_cells(self, row: Row) -> tuple[dict[str, tuple[str, Any]], dict[str, Any]]:
        """Each field's column and value, and the metadata."""
        named: dict[str, tuple[str, Any]] = {}
        metadata: dict[str, Any] = {}
        for column, value in self._plain_cells(row).items():
            field = self._field(column, row)
            if field is None:
                _keep(metadata, column, value)
            elif column == _PROMPTFOO_EXPECTED and not _names_an_answer(value):
                self._source.warn("an assertion in __expected is kept as metadata only.", row.place)
                _keep(metadata, column, value)
            else:
                cell = (column, _asserted(value) if column == _PROMPTFOO_EXPECTED else value)
                if field in named:
                    cell, other = self._choose(row, field, named[field], cell)
                    _keep(metadata, *other)
                named[field] = cell
        if "output" in named:
            self._output_columns.add(named["output"][0])
        return named, metadata

    def _plain_cells(self, row: Row) -> dict[str, Any]:
        cells = {}
        for column, value in row.cells.items():
            try:
                cells[str(column)] = plain(value)
            except BadValue as problem:
                raise self._error(row, column, problem) from None
        # promptfoo keeps a test's fields under `vars`.
        if isinstance(cells.get("vars"), dict):
            return {**cells.pop("vars"), **cells}
        return cells

    def _field(self, column: str, row: Row) -> str | None:
        if column not in self._fields:
            if len(self._fields) == MAX_COLUMNS:
                problem = f"a dataset may have {MAX_COLUMNS:,} columns at most. Remove some."
                raise self._source.error(problem, row.place)
            self._fields[column] = field_of(column)
            if plain_name(column) == "answer":
                self.answer_column = column
        return self._fields[column]

    def _choose(self, row: Row, field: str, *cells: tuple[str, Any]) -> list[tuple[str, Any]]:
        """Of two cells for one field, the one to use and then the other."""
        used, other = sorted(cells, key=lambda cell: rank_of(cell[0]))
        both = f"{quoted(used[0])} and {quoted(other[0])} both name the {field}"
        if field == "output":
            # The second may hold the right answers, so it must never stand in for a missing one.
            self._fields[other[0]] = None
        elif fields.is_blank(used[1]):
            # DeepEval writes both of its context columns, filled or not.
            return [other, used]
        elif fields.is_blank(other[1]) or used[1] == other[1]:
            return [used, other]
        if rank_of(used[0]) == rank_of(other[0]) or other[0] in self._output_columns:
            raise self._source.error(f"{both}. Rename or remove one.", row.place)
        self._source.warn(f"{both}. The first is used, and the second is kept as metadata.")
        return [used, other]

    def _error(self, row: Row, column: object, problem: BadValue) -> Exception:
        return self._source.error(str(problem), f"{row.place}, column {quoted(column)}")


def _keep(metadata: dict[str, Any], column: str, value: Any) -> None:
    if value is None or value == "":
        return
    if is_unnamed(column) and as_text(value).isdecimal():
        # The row numbers that pandas and R write would tie a case to its position.
        return
    if column in _METADATA_OBJECTS and isinstance(value, dict):
        for key, item in value.items():
            if item is not None:
                metadata.setdefault(key, item)
    else:
        metadata[column] = value


def _names_an_answer(value: Any) -> bool:
    assertion = _ASSERTION.fullmatch(as_text(value))
    return assertion is None or assertion[1] in _ASSERTIONS_OF_AN_ANSWER


def _asserted(value: Any) -> Any:
    assertion = _ASSERTION.fullmatch(as_text(value))
    return assertion[2] if assertion else value
