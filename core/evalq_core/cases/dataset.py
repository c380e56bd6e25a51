"""A dataset, validated as a whole and then read as often as needed."""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from evalq_core.cases.case import Case
from evalq_core.cases.files import read_file
from evalq_core.cases.limits import MAX_CASE_CHARACTERS, MAX_CASES, TOO_LARGE
from evalq_core.cases.objects import read_objects
from evalq_core.cases.row_parser import RowParser
from evalq_core.cases.source import Row, Source, quoted
from evalq_core.cases.spool import Entry, Spool
from evalq_core.errors import InputError
from evalq_core.jsontext import to_json

_FIELDS = ("input", "context", "expected", "output")


@dataclass
class _Columns:
    """The position of the first case that fills each column, which serves any head of the cases."""

    fields: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, int] = field(default_factory=dict)
    answer: str | None = None

    def note(self, case: Case, position: int) -> None:
        for name in _FIELDS:
            if getattr(case, name) is not None:
                self.fields.setdefault(name, position)
        for name in case.metadata:
            self.metadata.setdefault(name, position)


class DatasetDigest:
    """The running hash that identifies a dataset, fed each case's id and JSON in order."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, case_id: str, body: str) -> None:
        self._hash.update(f"{case_id}\n{body}\n".encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()[:32]


def fingerprint_of(questions: Iterable[tuple[str, str]]) -> str:
    """A hash of pairs of a case's id and its question's hash, whatever their order."""
    hashes = (hashlib.sha256(f"{question}{case_id}".encode()) for case_id, question in questions)
    return f"{sum(int.from_bytes(each.digest()) for each in hashes) % 2**128:032x}"


class Dataset:
    """Validated cases, made by `read_dataset`. Later changes to their source do not reach them."""

    def __init__(self, spool: Spool, size: int, columns: _Columns, source: Source) -> None:
        self._spool = spool
        self._size = size
        self._columns = columns
        self._source = source
        self.columns = frozenset(name for name, at in columns.fields.items() if at < size)
        self.metadata_columns = frozenset(n for n, at in columns.metadata.items() if at < size)
        self.warnings = list(source.warnings.values())

    def __iter__(self) -> Iterator[Case]:
        return self._spool.cases(self._size)

    def __len__(self) -> int:
        return self._size

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the ids, inputs and expected answers, in any order."""
        return fingerprint_of(self._spool.questions(self._size))

    @cached_property
    def digest(self) -> str:
        """A hash of every field of every case, in order."""
        hashed = DatasetDigest()
        for case_id, body in self._spool.texts(self._size):
            hashed.add(case_id, body)
        return str(hashed)

    def head(self, count: int) -> "Dataset":
        """The first cases, with the ids that they have in the whole."""
        if count < 1:
            raise InputError(f"The limit is {count}, which leaves no case. Give 1 or more.")
        return Dataset(self._spool, min(count, self._size), self._columns, self._source)

    def require_target_ready(self) -> None:
        """Refuses a dataset that a target cannot be run on."""
        count, place = self._spool.lacking("input", self._size)
        if count:
            raise self._source.error(
                f"no input to send to the target ({count} of {self._size} cases). Fill a column"
                " named input, or name no target to score recorded outputs.",
                place,
            )
        if self._columns.answer and "expected" not in self._columns.fields:
            raise self._source.error(
                f"with a target named, the column {quoted(self._columns.answer)} is ambiguous."
                " Rename it to expected if it holds the right answers, or to output if it holds"
                " recorded ones, which the target's will replace."
            )

    def require_recorded(self) -> None:
        """Refuses a dataset with no outputs to score, and adds a warning if some are missing."""
        if "output" not in self.columns:
            raise self._source.error(
                "there are no recorded answers to score. Add a column named output, or name a"
                " target to generate them (--model, or `target` in a benchmark file)."
            )
        count, place = self._spool.lacking("output", self._size)
        problem = f"no recorded output ({count} of {self._size} cases); they will count as errors."
        if count:
            self._warn(problem, place)
        if not any(case.output and case.output.strip() for case in self):
            self._warn("every recorded output is empty, and is scored as an empty answer.")

    def _warn(self, problem: str, place: str | None = None) -> None:
        warning = self._source.locate(problem, place)
        if warning not in self.warnings:
            self.warnings.append(warning)


def read_dataset(
    source: str | os.PathLike[str] | Iterable[Mapping[str, Any]], encoding: str | None = None
) -> Dataset:
    """Reads a file, rows, a dict of columns or a DataFrame. Raises InputError for any fault.

    With no `encoding`, a text file's is guessed.
    """
    if isinstance(source, str | os.PathLike):
        origin = Source(os.fspath(source))
        rows = read_file(Path(source), encoding, origin)
    else:
        origin = Source("The dataset")
        rows = read_objects(source, origin)
    columns = _Columns()
    try:
        spool = Spool(_entries(rows, columns, origin))
    except sqlite3.OperationalError as error:
        problem = f"cannot be copied to a temporary file ({error}). Free some space, or set TMPDIR."
        raise origin.error(problem) from error
    if not spool.size:
        raise origin.error("there are no cases in it.")
    if duplicate := spool.first_duplicate():
        (case_id, first), (_, second) = duplicate
        problem = f"the id {case_id!r} is already used on {first}. Give each case its own id."
        raise origin.error(problem, second)
    return Dataset(spool, spool.size, columns, origin)


def _entries(rows: Iterable[Row], columns: _Columns, source: Source) -> Iterator[Entry]:
    parser = RowParser(source)
    position = 0
    for row in rows:
        case = parser.parse(row)
        if case is None:
            continue
        if position == MAX_CASES:
            raise source.error(f"a dataset may have {MAX_CASES:,} cases at most. Split it.")
        body = to_json(case.to_dict())
        if len(body) > MAX_CASE_CHARACTERS:
            raise source.error(TOO_LARGE, row.place)
        columns.note(case, position)
        yield Entry(
            position=position,
            place=row.place,
            id=case.id or None,
            question=case.question_hash,
            has_input=case.input is not None,
            has_output=case.output is not None,
            body=body,
        )
        position += 1
    columns.answer = parser.answer_column
