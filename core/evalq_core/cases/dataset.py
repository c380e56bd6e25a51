"""A dataset, validated as a whole and then read as often as needed."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from evalq_core.cases.case import Case
from evalq_core.cases.entries import FilledColumns, Part, entry_of, merged_entries, parsed_entries
from evalq_core.cases.files import read_file
from evalq_core.cases.findings import Findings
from evalq_core.cases.hashes import DatasetDigest, fingerprint_of
from evalq_core.cases.mapping import ColumnMapping
from evalq_core.cases.objects import read_objects
from evalq_core.cases.recordings import for_target, in_each_repeat
from evalq_core.cases.source import Row, Source, quoted
from evalq_core.cases.spool import Entry, Spool
from evalq_core.errors import InputError

File = str | os.PathLike[str]
Select = Callable[[Source, Iterable[Row]], Iterator[Row]]
DatasetSource = File | Sequence[File] | Iterable[Mapping[str, Any]]


class Dataset:
    """Validated cases, made by `read_dataset`. Later changes to their source do not reach them."""

    def __init__(
        self, spool: Spool, size: int, columns: FilledColumns, source: Source, findings: Findings
    ) -> None:
        self._spool = spool
        self._size = size
        self._columns = columns
        self._source = source
        self._findings = findings
        self.readings = list(findings.readings)
        self.columns = frozenset(name for name, at in columns.fields.items() if at < size)
        self.metadata_columns = frozenset(n for n, at in columns.metadata.items() if at < size)
        self.recorded_repeats = columns.recorded_repeats
        self.warnings = list(source.warnings.values())
        self.holds_traces = source.holds_traces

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

    @property
    def distinct_questions(self) -> int:
        return self._spool.distinct_questions(self._size)

    def head(self, count: int) -> "Dataset":
        """The first cases, with the ids that they have in the whole."""
        if count < 1:
            raise InputError(f"The limit is {count}, which leaves no case. Give 1 or more.")
        return Dataset(
            self._spool, min(count, self._size), self._columns, self._source, self._findings
        )

    def read_for(self, *, has_target: bool, keeps_json: bool, wants_json: bool) -> "Dataset":
        """The cases as a run reads them, with a warning of each guess.

        With `keeps_json`, an answer such as {"answer": "Six"} stays JSON text. With `wants_json`,
        JSON text in an answer needs no warning.
        """
        findings = replace(self._findings, readings=dict(self._findings.readings))
        source = replace(self._source, warnings=dict(self._source.warnings))
        dataset = Dataset(self._spool, self._size, self._columns, source, findings)
        if has_target and self.recorded_repeats:
            dataset = dataset._changed(for_target)
        column = findings.answer_column
        if (
            has_target
            and column
            and all(findings.answered(case).expected or not case.output for case in self)
        ):
            dataset = dataset._changed(findings.answered)
            if "expected" in dataset.columns:
                source.warn(findings.took("expected", column))
                findings.answer_column = None
                findings.json_texts = {
                    n: w for n, w in findings.json_texts.items() if n != "output"
                }
        if findings.wrappers and not keeps_json:
            dataset = dataset._changed(findings.opened)
            for name, path in findings.wrappers.items():
                source.warn(findings.took(name, path))
        elif findings.wrappers and not wants_json:
            source.warn("answers that are objects reach your own metrics as JSON text.")
        if (first := findings.numbering.first) is not None:
            reading = f"a number is read as an option's index, counted from {first}"
            source.warn(f"{reading}. If that is wrong, write the options' letters.")
            if any(findings.numbering.settle(case) != case for case in dataset):
                dataset = dataset._changed(findings.numbering.settle)
                findings.readings[reading] = None
        source.warnings |= {warning: warning for warning in findings.json_warnings(wants_json)}
        return Dataset(dataset._spool, self._size, dataset._columns, source, findings)

    def _changed(self, change: Callable[[Case], Case]) -> "Dataset":
        """A copy with each case changed. The ids stay as they are."""
        columns = FilledColumns()

        def entries() -> Iterator[Entry]:
            for entry, case in zip(
                self._spool.entries(), self._spool.cases(self._spool.size), strict=True
            ):
                changed = replace(in_each_repeat(case, change), id=entry.id or "")
                columns.note(changed, entry.position)
                yield entry_of(changed, entry.position, entry.place, entry.stem)._replace(
                    id=case.id
                )

        return Dataset(Spool(entries()), self._size, columns, self._source, self._findings)

    def require_target_ready(self, has_user: bool = False) -> None:
        """Refuses a dataset that a target cannot be run on. A simulated user can speak first."""
        if has_user and "goal" not in self.columns:
            raise self._source.error(
                "the benchmark has a `user`, but no case has a goal for it. Add a column named"
                " goal, which says in words what the user wants."
            )
        count, place = self._spool.lacking("input", self._size)
        if count and has_user:
            silent = [case.id for case in self if not (case.input or case.goal)]
            if silent:
                raise self._source.error(
                    f"the case {quoted(silent[0])} has no input and no goal"
                    f" ({len(silent)} of {self._size} cases). Give it one of them."
                )
        elif count:
            raise self._source.error(
                f"no input to send to the target ({count} of {self._size} cases). Fill a column"
                " named input, give --column input=NAME, or name no target to score recorded"
                " outputs.",
                place,
            )
        if answer := self._findings.answer_column:
            raise self._source.error(
                f"with a target named, the column {quoted(answer)} is ambiguous."
                f" Give --column {quoted(f'expected={answer}')} if it holds the right answers."
                " Rename it to output if it holds recorded ones, which the target's will replace."
            )

    def require_recorded(self) -> None:
        """Refuses a dataset with no outputs to score, and adds a warning if some are missing."""
        if "output" not in self.columns:
            raise self._source.error(
                "there are no recorded answers to score. Add a column named output, give"
                " --column output=NAME, or name a target"
                " to generate them (--model, or `target` in a benchmark file)."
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
    source: DatasetSource,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    *,
    select: Select | None = None,
) -> Dataset:
    """Reads files, rows, a dict of columns or a DataFrame. Raises InputError for any fault.

    With no `encoding`, a text file's is guessed. `columns` maps fields to columns or JMESPaths.
    `select` chooses among each file's rows.
    """
    mapping = ColumnMapping(columns or {})
    parts = _parts(source, encoding, mapping.header_names)
    if select is not None:
        parts = list(_selected(parts, select)) or [(parts[0][0], ())]
    origin = parts[0][0] if len(parts) == 1 else Source("The dataset")
    filled, findings = FilledColumns(), Findings()
    try:
        spool = Spool(parsed_entries(parts, mapping, filled, findings))
        mapping.require_found(origin)
        repeats = spool.most_rows()
        if repeats > 1 or filled.recorded_repeats:
            filled = FilledColumns()
            spool = Spool(merged_entries(spool, repeats, filled, origin))
    except sqlite3.OperationalError as error:
        problem = f"cannot be copied to a temporary file ({error}). Free some space, or set TMPDIR."
        raise origin.error(problem) from error
    for part, _ in parts:
        findings.readings |= part.readings
        origin.warnings = part.warnings | origin.warnings
    return Dataset(spool, spool.size, filled, origin, findings)


def dataset_of(cases: Iterable[Case]) -> Dataset:
    """A dataset of cases that evalq made itself, which are taken as they are."""
    columns = FilledColumns()

    def entries() -> Iterator[Entry]:
        for position, case in enumerate(cases):
            columns.note(case, position)
            yield entry_of(case, position, f"case {case.id}", None)

    spool = Spool(entries())
    return Dataset(spool, spool.size, columns, Source("The dataset"), Findings())


def _parts(source: Any, encoding: str | None, mapped: frozenset[str]) -> list[Part]:
    """Each file's name and rows, which are not read yet."""
    files = source if isinstance(source, list | tuple) and source else [source]
    if not all(isinstance(file, str | os.PathLike) for file in files):
        origin = Source("The dataset")
        return [(origin, read_objects(source, origin))]
    origins = [Source(os.fspath(file), mapped=mapped) for file in files]
    paths = [os.path.realpath(origin.name) for origin in origins]
    for at, origin in enumerate(origins):
        if paths[at] in paths[:at]:
            raise origin.error("the dataset lists this file twice. Remove one.")
    return [(origin, read_file(Path(origin.name), encoding, origin)) for origin in origins]


def _selected(parts: list[Part], select: Select) -> Iterator[Part]:
    """The files that hold any of the chosen rows, with those rows."""
    for source, rows in parts:
        chosen = select(source, rows)
        if first := next(chosen, None):
            yield source, chain([first], chosen)
