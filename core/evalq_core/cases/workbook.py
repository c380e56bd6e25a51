"""Excel workbooks."""

import datetime
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from evalq_core.cases.columns import field_of
from evalq_core.cases.source import Row, Source, quoted
from evalq_core.cases.table import HEADER_SEARCH_ROWS, find_header, no_header, table_rows
from evalq_core.cases.workbook_archive import check_archive

_MERGED = "a merged cell's value is given to each row that it covers"
_DAMAGED = "this is not a readable workbook. Save it again as .xlsx or CSV."


def read_workbook(path: Path, source: Source) -> Iterator[Row]:
    """The rows of the visible sheet whose header names the most fields; of equals, the first."""
    try:
        check_archive(path, source)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [
                workbook.get_sheet_by_name(sheet.name)
                for sheet in workbook.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
                and sheet.typ == SheetTypeEnum.WorkSheet
            ]
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise source.error(_DAMAGED) from None
    headers = [(sheet, header) for sheet in sheets if (header := find_header(_top(sheet), source))]
    if not headers:
        raise no_header((cells for sheet in sheets for cells in _top(sheet)), source)
    sheet, header = max(headers, key=lambda found: found[1].known)
    if len(headers) > 1:
        source.warn(f"{len(headers)} sheets hold cases; only {quoted(sheet.name)} was read.")
    name = quoted(sheet.name)
    rows = _with_merged_cells(sheet, header.row, source)
    records = ((f"sheet {name} row {n}", cells) for n, cells in enumerate(rows, 1))
    return table_rows(islice(records, header.row, None), source)


def _with_merged_cells(sheet: CalamineSheet, header: int, source: Source) -> Iterator[list[str]]:
    """The rows, with a merged cell's value in each row that it covers under the header.

    It is not copied sideways, where a section's title would become its own right answer.
    """
    # Rows are read from the top of the sheet, but from its first filled column.
    left = sheet.start[1] if sheet.start else 0
    starting = defaultdict(list)
    for (top, first), (bottom, _) in sheet.merged_cell_ranges or ():
        if top > header:
            starting[top].append((bottom, first - left))
    covering: dict[int, tuple[int, str]] = {}
    fillable: set[int] = set()
    for row, cells in enumerate(_cells(sheet)):
        if row == header:
            fillable = {column for column, name in enumerate(cells) if field_of(name) != "id"}
        for bottom, column in starting.get(row, ()):
            if column in fillable:
                covering[column] = (bottom, cells[column])
        covering = {column: span for column, span in covering.items() if span[0] >= row}
        # A row that merged cells alone fill is only the lower part of the row above.
        for column, (_, text) in covering.items() if any(cells) else ():
            if text and not cells[column]:
                source.warn(f"{_MERGED}.")
                source.readings[_MERGED] = None
                cells[column] = text
        yield cells


def _top(sheet: CalamineSheet) -> Iterator[list[str]]:
    return islice(_cells(sheet), HEADER_SEARCH_ROWS)


def _cells(sheet: CalamineSheet) -> Iterator[list[str]]:
    if sheet.start is not None:
        for values in sheet.iter_rows():
            yield [_shown(value) for value in values]


def _shown(value: object) -> str:
    """A cell as Excel shows it in the General format, with dates in ISO form."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return str(value)
