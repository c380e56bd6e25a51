"""From a row of any format to a case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from evalq_core.cases import fields, known_shapes, promptfoo
from evalq_core.cases.agent_columns import AGENT_NAMES, with_agent_columns
from evalq_core.cases.case import Case
from evalq_core.cases.choices import options_of
from evalq_core.cases.columns import NAME_THE_COLUMNS, field_of, is_unnamed, plain_name, rank_of
from evalq_core.cases.findings import Findings
from evalq_core.cases.limits import MAX_COLUMNS
from evalq_core.cases.list_cells import parse_list
from evalq_core.cases.mapping import METADATA, ColumnMapping
from evalq_core.cases.passages import passage_text
from evalq_core.cases.source import BadValue, Row, Source, quoted
from evalq_core.cases.values import as_text, plain

T = TypeVar("T")
# Each field's column and value.
Named = dict[str, tuple[str, Any]]

_ONLY_A_CHECK = "is kept as metadata only, unless `checks` is among the metrics."
_METADATA_OBJECTS = ("metadata", "additional_metadata")
# The columns in which Langfuse's and LangSmith's tables spell an object.
_SPELT_OBJECTS = ("input", "inputs", "expectedoutput")


@dataclass(frozen=True, slots=True)
class Parsed:
    """A row's case, with an empty id if the row gives none.

    With `borrows_expected`, another tool's column gave the expected answer. That is no part of the
    id, so that a case keeps its id when such a column becomes known.
    """

    case: Case
    borrows_expected: bool


class RowParser:
    """Turns one file's rows into cases, and adds what it learns of them to `findings`."""

    def __init__(self, source: Source, mapping: ColumnMapping, findings: Findings) -> None:
        self._source = source
        self._mapping = mapping
        self._findings = findings
        self._fields: dict[str, str | None] = {}
        self._output_columns: set[str] = set()
        self.answer_column: str | None = None

    def parse(self, row: Row) -> Parsed | None:
        """The row's case, or None for an empty row."""
        try:
            return self._parse(row)
        except BadValue as problem:
            raise self._source.error(str(problem), row.place) from None

    def _parse(self, row: Row) -> Parsed | None:
        named, metadata = self._sort_cells(row)
        if not metadata and all(fields.is_blank(value) for _, value in named.values()):
            return None
        self._open_input(row, named)
        self._split_passages(row, named, metadata)
        borrowed = self._borrow(row, named, metadata)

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
        if named.get("expected", ("",))[0] == promptfoo.EXPECTED and case.expected is not None:
            written = row.cells.get(promptfoo.EXPECTED)
            case = replace(case, assertion=written if isinstance(written, str) else None)
        passages = named["context"][1] if "context" in named else None
        warn = partial(self._source.warn, place=row.place)
        case = with_agent_columns(case, passages, "output" in named, warn)
        if not (case.input or case.context or case.expected or case.output or case.goal):
            self._refuse_hollow(row, named)
        self._note_objects(row, named, case)
        answered = self._with_right_answer(named, case)
        return Parsed(answered, "expected" in borrowed or answered is not case)

    def _open_input(self, row: Row, named: Named) -> None:
        """Takes the question out of an object such as {"question": …}."""
        if "input" not in named or "input" in self._mapping.columns:
            return
        column, value = named["input"]
        value = self._structure(row, column, value)
        if inner := known_shapes.question_in(value):
            named["input"] = (column + inner.path, inner.value)
            self._took("input", column + inner.path)
            for key in value:
                if field_of(key) == "context" and self._is_open("context", named):
                    named["context"] = (f"{column}.{key}", value[key])

    def _split_passages(self, row: Row, named: Named, metadata: dict[str, Any]) -> None:
        column, value = named.get("context", ("", None))
        if passages := known_shapes.deepeval_passages(value, row.cells):
            named["context"] = (column, passages)
            self._source.warn(
                f"{quoted(column)} was split into passages at each |, as in DeepEval."
            )
        elif (
            column == "retrieval_context"
            and isinstance(value, str)
            and "|" in value
            and not parse_list(value)
        ):
            self._source.warn(
                f"{quoted(column)} is read as one passage, though it holds a |. To give "
                'several, write a list: ["one", "two"].',
                row.place,
            )
        if unmarked := known_shapes.without_hops(metadata.get("reference_contexts")):
            metadata["reference_contexts"] = unmarked
            self._source.warn("Ragas's <1-hop> marks were left out of 'reference_contexts'.")

    def _borrow(self, row: Row, named: Named, metadata: dict[str, Any]) -> set[str]:
        """Fills the fields that have no column from other tools' columns, and returns which."""
        if not metadata:
            return set()
        wanted = {"input", "expected", "output"} - named.keys()
        found = known_shapes.known_fields(metadata, wanted)
        assertions = promptfoo.asserted_answers(metadata)
        answers = [answer for answer in assertions if answer is not None]
        if answers and "expected" in wanted - found.keys():
            column = "assert" if "assert" in metadata else "__expectedN"
            found["expected"] = known_shapes.Found(column, answers if answers[1:] else answers[0])
            assertions = [answer for answer in assertions if answer is None]
            if answers[1:]:
                self._source.warn(
                    "several assertions became acceptable answers, of which any one will do. "
                    "To ask for all, score `checks`.",
                    row.place,
                )
        if assertions:
            self._source.warn(f"a promptfoo assertion {_ONLY_A_CHECK}", row.place)
        for field, (path, value) in found.items():
            named[field] = (path, value)
            self._took(field, path)
        return set(found)

    def _with_right_answer(self, named: Named, case: Case) -> Case:
        """Reads `answer` as the expected one, if its shape says so and the output is elsewhere."""
        options, column = options_of(case), self.answer_column
        key = named.get("expected", ("", None))[1]
        if case.expected is None and column and "expected" not in self._mapping.columns:
            is_output = named.get("output", ("", None))[0] == column
            key = named["output"][1] if is_output else case.metadata.get(column)
            right = None if key is None else known_shapes.right_answer(key, bool(options))
            if right is not None and not is_output:
                self._took("expected", column)
                case = replace(case, expected=fields.read_expected(right, from_table=False))
        if options:
            self._findings.numbering.see(key, options)
        return case

    def _note_objects(self, row: Row, named: Named, case: Case) -> None:
        for field, (column, cell) in named.items():
            value = self._structure(row, column, cell)
            if field == "context":
                items = known_shapes.unspelt(value)
                items = items if isinstance(items, list) else [items]
                value = next((i for i in items if i and passage_text(i) is None), None)
            elif field == "expected" and isinstance(value, list):
                value = next((item for item in value if isinstance(item, dict | list)), None)
            if isinstance(value, dict | list) and (field != "input" or isinstance(case.input, str)):
                place = self._source.locate("", row.place)
                may_open = field not in self._mapping.columns
                self._findings.see_object(field, column, value, place, may_open)

    def _structure(self, row: Row, column: str, value: Any) -> Any:
        is_spelt = row.from_table and plain_name(column) in _SPELT_OBJECTS
        parsed = known_shapes.unspelt(value) if is_spelt else value
        return parsed if isinstance(parsed, dict) else value

    def _is_open(self, field: str, named: Named) -> bool:
        is_empty = fields.is_blank(named.get(field, ("", None))[1])
        return is_empty and field not in self._mapping.columns

    def _took(self, field: str, path: str) -> None:
        self._source.warn(self._findings.took(field, path))

    def _refuse_hollow(self, row: Row, named: Mapping[str, Any]) -> None:
        found = ", ".join(quoted(column) for column in list(row.cells)[:12])
        if self._mapping.columns:
            problem = f"`columns` finds nothing in this row, which has {found}. Check the names."
        elif named.keys() - {"id"}:
            problem = "this case has no input, context, expected or output. Fill or delete it."
        else:
            problem = f"no column has a known name; found {found}. {NAME_THE_COLUMNS}"
        raise self._source.error(problem, row.place)

    def _sort_cells(self, row: Row) -> tuple[Named, dict[str, Any]]:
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
                self._source.warn(f"an assertion in __expected {_ONLY_A_CHECK}", row.place)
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
