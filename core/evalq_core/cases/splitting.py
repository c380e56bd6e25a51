"""One dataset for each value of a column, as when a file holds several systems' answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from evalq_core.cases.dataset import Dataset, read_dataset
from evalq_core.cases.fields import is_blank
from evalq_core.cases.source import Row, Source, quoted
from evalq_core.cases.values import as_text
from evalq_core.jsontext import well_formed
from evalq_core.wording import did_you_mean

MOST_VALUES = 100
_LONGEST_VALUE = 200
_COLUMNS_SHOWN = 12


def split_dataset(
    source: Any,
    column: str,
    encoding: str | None,
    columns: Mapping[str, str],
    read: Callable[..., Dataset] = read_dataset,
) -> dict[str, Dataset]:
    """The datasets by value, in the order of the file. It is read once for each, to save memory.

    The column is left out of the cases. It would enter the ids that are made for them, and so
    keep them from pairing.
    """
    first = _Split(column)
    dataset = read(source, encoding, columns, select=first.rows)
    return {
        value: read(source, encoding, columns, select=_Split(column, value).rows) if at else dataset
        for at, value in enumerate(first.values)
    }


@dataclass
class _Split:
    """Picks the rows of one value, by default the first, and notes all the `values`."""

    column: str
    wanted: str | None = None
    values: dict[str, None] = field(default_factory=dict)

    def rows(self, source: Source, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if all(map(is_blank, row.cells.values())):
                continue
            cell, rest = self._take(row.cells)
            if cell is None and isinstance(inner := rest.get("metadata"), Mapping):
                cell, rest["metadata"] = self._take(inner)
            value = "" if is_blank(cell) else well_formed(as_text(cell)).strip()
            self.values[value] = None
            if problem := self._problem(value, row):
                raise source.error(problem, row.place)
            self.wanted = self.wanted or value
            if value == self.wanted:
                yield row._replace(cells=rest)

    def _take(self, cells: Mapping[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        """The column's cell, and the others."""
        rest, wanted = dict(cells), self.column.strip().casefold()
        alike = (name for name in rest if str(name).strip().casefold() == wanted)
        name = self.column if self.column in rest else next(alike, self.column)
        return rest.pop(name, None), rest

    def _problem(self, value: str, row: Row) -> str | None:
        column = quoted(self.column)
        if not value:
            names = [str(name) for name, cell in row.cells.items() if not is_blank(cell)]
            hint = did_you_mean(self.column, names)
            has = f"It has {', '.join(map(quoted, names[:_COLUMNS_SHOWN]))}."
            return f"this row has no {column} to split by. {hint or has}"
        if len(self.values) > MOST_VALUES or len(value) > _LONGEST_VALUE:
            return (
                f"a column to split by may have {MOST_VALUES} values, of {_LONGEST_VALUE} "
                f"characters at most. In place of {column}, choose the one that names the system."
            )
        return None
