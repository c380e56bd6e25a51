"""Pages that are bounded in bytes as well as in rows, so that memory stays flat."""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Select, Text, func, literal
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from evalq_core.store.database import Database
from evalq_core.store.schema.columns import JsonText

AnySelect = Select[*tuple[Any, ...]]
# A query, and its column that holds a case's position.
Read = tuple[AnySelect, ColumnElement[int]]

PAGE = 500
PAGE_BYTES = 4_000_000


def pages(
    database: Database, query: AnySelect, position: ColumnElement[int], cases: int, size: int
) -> Iterator[Sequence[Any]]:
    """A query's rows, up to `size` cases at a time."""
    for span in spans(database, range(cases), size, (query, position)):
        yield database.rows(query.where(among(position, span)))


def spans(
    database: Database, positions: Sequence[int], size: int, *reads: Read
) -> Iterator[Sequence[int]]:
    """Splits positions into spans of up to `size`, of which the reads fetch PAGE_BYTES at most.

    A case that is larger than that has a span to itself.
    """
    for start in range(0, len(positions), size):
        span = positions[start : start + size]
        stored = sum(_stored_bytes(database, read, span) for read in reads) if len(span) > 1 else 0
        if stored <= PAGE_BYTES:
            yield span
        else:
            smaller = max(1, len(span) // ceil(stored / PAGE_BYTES))
            yield from spans(database, span, smaller, *reads)


def among(column: ColumnElement[int], positions: Sequence[int]) -> ColumnElement[bool]:
    if isinstance(positions, range):
        return column.between(positions.start, positions.stop - 1)
    return column.in_(positions)


def batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Rows to insert. A batch ends at PAGE rows, or once it has PAGE_BYTES."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += _rough_size(row)
        if len(batch) >= PAGE or size >= PAGE_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _rough_size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_rough_size, value.values()))
    return sum(map(_rough_size, value)) if isinstance(value, list) else 8


def _stored_bytes(database: Database, read: Read, span: Sequence[int]) -> int:
    query, position = read
    texts = [each for each in query.selected_columns if isinstance(each.type, JsonText | Text)]
    if not texts:
        return 0
    zero = literal(0, BigInteger)
    sums = (func.coalesce(func.sum(_ByteLength(each)), zero) for each in texts)
    totals = query.with_only_columns(*sums, maintain_column_froms=True).order_by(None)
    return int(sum(database.rows(totals.where(among(position, span)))[0]))


class _ByteLength(FunctionElement[int]):
    type = BigInteger()
    inherit_cache = True


@compiles(_ByteLength, "sqlite")
def _sqlite_length(element: _ByteLength, compiler: SQLCompiler, **options: Any) -> str:
    return f"length(CAST({compiler.process(element.clauses, **options)} AS BLOB))"


@compiles(_ByteLength, "postgresql")
def _postgresql_length(element: _ByteLength, compiler: SQLCompiler, **options: Any) -> str:
    return f"octet_length({compiler.process(element.clauses, **options)})"
