"""What CSV files and worksheets share: a header somewhere near the top, and rows under it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from evalq_core.cases.columns import FLATTENED, NAME_THE_COLUMNS, field_of, plain_name
from evalq_core.cases.source import Row, Source, quoted

HEADER_SEARCH_ROWS = 50
MMLU_HEADER = ["input", "A", "B", "C", "D", "expected"]


class Header(NamedTuple):
    row: int
    known: int
    width: int


def find_header(top: Iterable[Sequence[str]], source: Source) -> Header | None:
    """The first row that names a field, unless it is a title: a wider row then names more."""

    def usual(cell: str) -> str | None:
        return plain_name(cell) if plain_name(cell) in source.mapped else field_of(cell)

    def flattened(cell: str) -> str | None:
        return parts[1].lower() if (parts := FLATTENED.fullmatch(cell.strip())) else None

    rows = list(top)
    return _find_header(rows, usual) or _find_header(rows, flattened)


def _find_header(top: list[Sequence[str]], name_of: Callable[[str], str | None]) -> Header | None:
    best = None
    for index, cells in enumerate(top):
        known = len({name_of(cell) for cell in cells if len(cell) < 100} - {None})
        width = sum(1 for cell in cells if cell.strip())
        if known and (best is None or (known > best.known and width > best.width)):
            best = Header(index, known, width)
    return best


def is_mmlu(top: Iterable[Sequence[str]]) -> bool:
    """Whether rows are as MMLU's, which have no header: a question, four options and a letter."""
    rows = [[cell.strip() for cell in cells] for cells in top if any(map(str.strip, cells))]
    if not rows or any(map(field_of, rows[0])):
        return False
    return all(
        len(cells) > 5 and cells[5] in MMLU_HEADER[1:-1] and not any(cells[6:]) for cells in rows
    )


def no_header(top: Iterable[Sequence[str]], source: Source) -> Exception:
    first = next((cells for cells in top if any(cells)), None)
    if first is None:
        return source.error("there are no cases in it.")
    found = ", ".join(quoted(cell) for cell in first[:12])
    return source.error(f"no header was found; the first row has {found}. {NAME_THE_COLUMNS}")


def table_rows(records: Iterator[tuple[str, list[str]]], source: Source) -> Iterator[Row]:
    """A table's rows, from the places and cells of its header and of everything under it."""
    place, header = next(records)
    names = _column_names(header, place, source)
    width = len(names)
    for place, cells in records:
        if not any(map(str.strip, cells)):
            continue
        if cells == header:
            source.warn("the header is repeated, and was passed over.", place)
            continue
        if extra := [quoted(cell) for cell in cells[width:] if cell.strip()]:
            raise source.error(
                f"{len(cells)} cells under a header of {width}; the extra cells are"
                f" {', '.join(extra[:5])}. Put double quotes around a cell that holds the"
                " separator, or name the extra columns.",
                place,
            )
        if len(cells) < width:
            source.warn("a row has fewer cells than the header; the last count as missing.", place)
        yield Row(place, dict(zip(names, cells, strict=False)), from_table=True)


def _column_names(header: list[str], place: str, source: Source) -> list[str]:
    names = [cell.strip().lstrip("\ufeff") for cell in header]
    while not names[-1]:
        names.pop()
    for index, name in enumerate(names):
        if not name:
            # As pandas names them, and it may have done so already in an earlier round trip.
            unnamed = f"Unnamed: {index}"
            names[index] = f"{unnamed}.0" if unnamed in names else unnamed
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise source.error(f"{count} columns are named {quoted(name)}. Rename them.", place)
    return names
