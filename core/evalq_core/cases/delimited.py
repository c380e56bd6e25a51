"""CSV and TSV, with whatever separator the header shows."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from evalq_core.cases.encoding import read_lines
from evalq_core.cases.limits import MAX_CASE_CHARACTERS, TOO_LARGE
from evalq_core.cases.source import Row, Source
from evalq_core.cases.table import (
    HEADER_SEARCH_ROWS,
    MMLU_HEADER,
    find_header,
    is_mmlu,
    no_header,
    table_rows,
)

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = ",;\t|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=([^\w"\r\n])"?[,;\t]*\r?\n?', re.IGNORECASE)


@dataclass(frozen=True)
class _Layout:
    separator: str
    lines_above: int
    padded: bool
    quotes: bool = True


def read_delimited(path: Path, encoding: str, source: Source) -> Iterator[Row]:
    """The rows of a CSV or TSV file."""
    # The csv module has one limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CASE_CHARACTERS))
    if headless := _headless_layout(path, encoding, source):
        source.warn("it has no header, so it was read as MMLU's: a question, A to D, the answer.")
        records = _records(read_lines(path, encoding, source), headless, source)
        return table_rows(chain([("line 1", MMLU_HEADER)], records), source)
    top = list(islice(read_lines(path, encoding, source), HEADER_SEARCH_ROWS))
    layout = _find_layout(top, source)
    if layout.separator == "\t" and not _quotes_pair_up(read_lines(path, encoding, source), layout):
        source.warn("its double quotes do not enclose cells, so they were read as text.")
        layout = replace(layout, quotes=False)
    return table_rows(_records(read_lines(path, encoding, source), layout, source), source)


def _headless_layout(path: Path, encoding: str, source: Source) -> _Layout | None:
    declared = _DECLARED_SEPARATOR.fullmatch(next(read_lines(path, encoding, source), ""))
    for separator in declared[1] if declared else _SEPARATORS:
        layout = _Layout(separator, lines_above=int(bool(declared)), padded=True)
        with suppress(csv.Error):
            rows = _reader(read_lines(path, encoding, source), layout)
            if is_mmlu(islice(rows, HEADER_SEARCH_ROWS)):
                return layout
    return None


def _find_layout(top: list[str], source: Source) -> _Layout:
    declared = _DECLARED_SEPARATOR.fullmatch(top[0]) if top else None
    usual = "\t" + _SEPARATORS if source.name.lower().endswith((".tsv", ".tsv.gz")) else _SEPARATORS
    separators = declared[1] if declared else usual
    headers = {
        separator: header
        for separator in separators
        if (header := find_header((_split(line, separator) for line in top), source))
    }
    if not headers:
        raise no_header((_split(line, separators[0]) for line in top), source)
    separator = max(headers, key=lambda each: (headers[each].known, -headers[each].row))
    row = headers[separator].row
    return _Layout(separator, row, padded=f"{separator} " in top[row])


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _reader(lines: Iterator[str], layout: _Layout) -> "Reader":
    return csv.reader(
        islice(lines, layout.lines_above, None),
        delimiter=layout.separator,
        skipinitialspace=layout.padded,
        quoting=csv.QUOTE_MINIMAL if layout.quotes else csv.QUOTE_NONE,
        strict=True,
    )


def _quotes_pair_up(lines: Iterator[str], layout: _Layout) -> bool:
    """Excel and pandas quote the cells of a TSV file. Most other programs never do."""
    try:
        for _ in _reader(lines, layout):
            pass
    except csv.Error:
        return False
    return True


def _records(
    lines: Iterator[str], layout: _Layout, source: Source
) -> Iterator[tuple[str, list[str]]]:
    reader = _reader(lines, layout)
    line = layout.lines_above + 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = layout.lines_above + reader.line_num + 1
    except csv.Error as error:
        problem = (
            TOO_LARGE
            if "field limit" in str(error)
            else "a quoted cell is not closed where it ends. Put double quotes around the whole"
            ' cell, and write each one inside it twice ("").'
        )
        raise source.error(problem, f"line {line}") from None
