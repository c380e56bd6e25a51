"""From a row of any format to a case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from evalq_core.cases import fields, known_shapes, promptfoo
from evalq_core.cases.agent_columns import with_agent_columns
from evalq_core.cases.case import Case
from evalq_core.cases.cell_sorter import CellSorter, Named
from evalq_core.cases.choices import options_of
from evalq_core.cases.columns import NAME_THE_COLUMNS, field_of, plain_name
from evalq_core.cases.findings import Findings
from evalq_core.cases.list_cells import parse_list
from evalq_core.cases.mapping import ColumnMapping
from evalq_core.cases.passages import passage_text
from evalq_core.cases.source import BadValue, Row, Source, quoted

T = TypeVar("T")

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
        self._sorter = CellSorter(source, mapping)

    @property
    def answer_column(self) -> str | None:
        return self._sorter.answer_column

    def parse(self, row: Row) -> Parsed | None:
        """The row's case, or None for an empty row."""
        try:
            return self._parse(row)
        except BadValue as problem:
            raise self._source.error(str(problem), row.place) from None

    def _parse(self, row: Row) -> Parsed | None:
        named, metadata = self._sorter.sort(row)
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
                raise self._source.cell_error(problem, row, column) from None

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
            self._findings.readings[known_shapes.PASSAGES_SPLIT] = None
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
            self._findings.readings[known_shapes.HOPS_LEFT_OUT] = None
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
            self._source.warn(f"a promptfoo assertion {promptfoo.ONLY_A_CHECK}", row.place)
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
