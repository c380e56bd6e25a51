"""What must be known about a workbook before it is loaded, and what loading would hide."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from evalq_core.cases.limits import MAX_DOCUMENT_BYTES, MAX_SHEET_CELLS
from evalq_core.cases.source import Source

_CHUNK = 1 << 20
_LONGEST_FORMULA = 10_000
_FILLED_CELL = re.compile(
    rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Za-z]{1,7})(\d{1,12})["'][^<>]*+(?<!/)>"""
)
_UNCALCULATED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_TEXT_RESULT = b't="str"'
_ERROR_VALUE = b' t="e"'


def check_archive(path: Path, source: Source) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_DOCUMENT_BYTES:
            limit = MAX_DOCUMENT_BYTES // 10**6
            raise source.error(f"a workbook may unpack to {limit} MB at most. Save it as CSV.")
        if "xl/workbook.xml" not in archive.namelist():
            raise source.error("this is not an xlsx workbook. Save it as .xlsx or CSV.")
        sheets = [name for name in archive.namelist() if "worksheets/" in name]
        # A sheet is loaded as a full grid, so one far-off cell in a tiny file can take gigabytes.
        if sum(_grid_size(_chunks(archive, name), source) for name in sheets) > MAX_SHEET_CELLS:
            raise source.error(
                f"a workbook may span {MAX_SHEET_CELLS:,} cells at most, empty ones included."
                " Delete any stray cell far from the table, or save the sheet as CSV."
            )


def _chunks(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """The member's XML, cut between rows where it can be."""
    rest = b""
    with archive.open(name) as member:
        while chunk := member.read(_CHUNK):
            whole, end, rest = (rest + chunk).rpartition(b"</row>")
            if len(rest) > _CHUNK:
                whole, rest = whole + end + rest, rest[-200:]
            yield whole
    yield rest


def _grid_size(chunks: Iterator[bytes], source: Source) -> int:
    rows = columns = 0
    for chunk in chunks:
        if cells := _FILLED_CELL.findall(chunk):
            rows = max(rows, *(int(row) for _, row in cells))
            columns = max(columns, *map(_column_number, {letters for letters, _ in cells}))
        _warn_of_lost_values(chunk, source)
    return rows * columns


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters.upper():
        number = number * 26 + letter - ord("A") + 1
    return number


def _warn_of_lost_values(xml: bytes, source: Source) -> None:
    if _ERROR_VALUE in xml:
        source.warn("cells that hold an Excel error, such as #N/A, were read as empty.")
    for formula in _UNCALCULATED.finditer(xml):
        start = xml.rfind(b"<c ", max(0, formula.start() - _LONGEST_FORMULA), formula.start())
        if _TEXT_RESULT not in xml[start : formula.start()]:
            source.warn(
                "formulas with no saved result were read as empty. Open the workbook and save it"
                " again, or use CSV if cells that start with = are text."
            )
            return
