"""Excel workbooks."""

import datetime
import zipfile
import zlib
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

from evalq_core.cases.source import Row, Source, quoted
from evalq_core.cases.table import HEADER_SEARCH_ROWS, find_header, no_header, table_rows
from evalq_core.cases.workbook_archive import check_archive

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
    headers = [(sheet, header) for sheet in sheets if (header := find_header(_top(sheet)))]
    if not headers:
        raise no_header((cells for sheet in sheets for cells in _top(sheet)), source)
    sheet, header = max(headers, key=lambda found: found[1].known)
    if len(headers) > 1:
        source.warn(f"{len(headers)} sheets hold cases; only {quoted(sheet.name)} was read.")
    name = quoted(sheet.name)
    records = ((f"sheet {name} row {n}", cells) for n, cells in enumerate(_cells(sheet), 1))
    return table_rows(islice(records, header.row, None), source)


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
