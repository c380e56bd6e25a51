"""Excel workbooks."""

import datetime
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from evalq_core.cases.limits import MAX_DOCUMENT_BYTES
from evalq_core.cases.source import Row, Source, quoted
from evalq_core.cases.table import HEADER_SEARCH_ROWS, find_header, no_header, table_rows

_DAMAGED = "this is not a readable workbook. Save it again as .xlsx or CSV."


def read_workbook(path: Path, source: Source) -> Iterator[Row]:
    """The visible sheet whose header names the most fields; of equals, the first."""
    try:
        _check_size(path, source)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [
                workbook.get_sheet_by_name(sheet.name)
                for sheet in workbook.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            ]
    except (CalamineError, zipfile.BadZipFile):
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


def _check_size(path: Path, source: Source) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_DOCUMENT_BYTES:
            limit = MAX_DOCUMENT_BYTES // 10**6
            raise source.error(f"a workbook may unpack to {limit} MB at most. Save it as CSV.")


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
