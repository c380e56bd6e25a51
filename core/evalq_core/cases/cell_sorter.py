"""Which of a row's cells are a case's fields, and which are its metadata."""

from typing import Any

from evalq_core.cases import fields, promptfoo
from evalq_core.cases.agent_columns import AGENT_NAMES
from evalq_core.cases.columns import field_of, is_unnamed, plain_name, rank_of
from evalq_core.cases.limits import MAX_COLUMNS
from evalq_core.cases.mapping import METADATA, ColumnMapping
from evalq_core.cases.source import BadValue, Row, Source, quoted
from evalq_core.cases.values import as_text, plain

# Each field's column and value.
Named = dict[str, tuple[str, Any]]

_METADATA_OBJECTS = ("metadata", "additional_metadata")


class CellSorter:
    """Sorts one file's cells by their columns' names, and by the user's `columns`.

    `answer_column` is a column named `answer`, which may hold recorded answers or the right ones.
    """

    def __init__(self, source: Source, mapping: ColumnMapping) -> None:
        self._source = source
        self._mapping = mapping
        self._fields: dict[str, str | None] = {}
        self._output_columns: set[str] = set()
        self.answer_column: str | None = None

    def sort(self, row: Row) -> tuple[Named, dict[str, Any]]:
        """Each field's column and value, and the metadata."""
        cells = self._plain_cells(row)
        mapped = self._mapping.pick(cells)
        taken = {column for column, _ in mapped.values()}
        named: Named = {}
        metadata: dict[str, Any] = {}
        for column, value in cells.items():
            field = self._field(column, row)
            if field is None or field in mapped or column in taken:
                if field is None or column not in taken:
                    _keep(metadata, column, value)
            elif column == promptfoo.EXPECTED and not promptfoo.names_an_answer(value):
                self._source.warn(f"an assertion in __expected {promptfoo.ONLY_A_CHECK}", row.place)
                _keep(metadata, column, value)
            else:
                if plain_name(column) == "answer":
                    self.answer_column = column
                is_assertion = column == promptfoo.EXPECTED
                cell = (column, promptfoo.asserted(value) if is_assertion else value)
                if field in named:
                    cell, other = self._choose(row, field, named[field], cell)
                    _keep(metadata, *other)
                named[field] = cell
        if "output" in named:
            self._output_columns.add(named["output"][0])
        return named | _mapped_fields(mapped, metadata), metadata

    def _plain_cells(self, row: Row) -> dict[str, Any]:
        cells = {}
        for column, value in row.cells.items():
            try:
                cells[str(column)] = plain(value)
            except BadValue as problem:
                raise self._source.cell_error(problem, row, column) from None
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


def _mapped_fields(mapped: Named, metadata: dict[str, Any]) -> Named:
    """The mapped fields of a case. What is mapped to metadata, as choices are, is put there."""
    named = {}
    for field, cell in mapped.items():
        if field == "choices" or field.startswith(METADATA):
            _keep(metadata, field.removeprefix(METADATA), cell[1])
        elif field in AGENT_NAMES:
            _keep(metadata, AGENT_NAMES[field][0], cell[1])
        else:
            named[field] = cell
    return named
