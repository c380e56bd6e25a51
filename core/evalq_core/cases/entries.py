"""From the rows of a dataset's files to the entries of its spool."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from evalq_core.cases.case import Case
from evalq_core.cases.findings import Findings
from evalq_core.cases.known_shapes import case_rows
from evalq_core.cases.limits import MAX_CASE_CHARACTERS, MAX_CASES, TOO_LARGE, TOO_MANY
from evalq_core.cases.mapping import ColumnMapping
from evalq_core.cases.recordings import merged
from evalq_core.cases.row_parser import RowParser
from evalq_core.cases.source import Row, Source
from evalq_core.cases.spool import Entry, Spool
from evalq_core.jsontext import to_json

# A file, or the data in memory, with its rows.
Part = tuple[Source, Iterable[Row]]


@dataclass
class FilledColumns:
    """The position of the first case that fills each column, which serves any head of the cases."""

    fields: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, int] = field(default_factory=dict)
    recorded_repeats: int = 0

    def note(self, case: Case, position: int) -> None:
        fields, metadata = case.columns()
        if case.recordings:
            self.recorded_repeats = len(case.recordings)
        for name in fields:
            self.fields.setdefault(name, position)
        for name in metadata:
            self.metadata.setdefault(name, position)


def parsed_entries(
    parts: list[Part],
    mapping: ColumnMapping,
    columns: FilledColumns,
    findings: Findings,
) -> Iterator[Entry]:
    """An entry for each row that holds a case."""
    position = 0
    for source, rows in parts:
        parser = RowParser(source, mapping, findings)
        start, has_expected = position, False
        for row in (inner for outer in rows for inner in case_rows(outer)):
            if (parsed := parser.parse(row)) is None:
                continue
            if position == MAX_CASES:
                raise source.error(TOO_MANY)
            case = parsed.case
            stem = replace(case, expected=None).question_hash if parsed.borrows_expected else None
            place = row.place if len(parts) == 1 else f"{source.name}, {row.place}"
            entry = entry_of(case, position, place, stem)
            if len(entry.body) > MAX_CASE_CHARACTERS:
                raise source.error(TOO_LARGE, row.place)
            columns.note(case, position)
            has_expected |= case.expected is not None
            yield entry
            position += 1
        if position == start:
            raise source.error("there are no cases in it.")
        if not has_expected:
            findings.answer_column = findings.answer_column or parser.answer_column


def merged_entries(
    rows: Spool, repeats: int, columns: FilledColumns, source: Source
) -> Iterator[Entry]:
    """An entry for each id, with its rows as the case's recordings."""
    for position, (case_id, same) in enumerate(rows.by_id()):
        cases = [
            (row.place, Case.from_dict(json.loads(row.body) | {"id": case_id})) for row in same
        ]
        first = same[0]
        case = replace(merged(cases, repeats, source), id=first.id or "")
        entry = entry_of(case, position, first.place, first.stem)
        if len(entry.body) > MAX_CASE_CHARACTERS:
            raise source.error(TOO_LARGE, first.place)
        columns.note(case, position)
        yield entry


def entry_of(case: Case, position: int, place: str, stem: str | None) -> Entry:
    question = case.question_hash
    return Entry(
        position=position,
        place=place,
        id=case.id or None,
        question=question,
        has_input=case.input is not None,
        has_output=case.output is not None,
        stem=stem or question,
        body=to_json(case.to_dict()),
    )
