"""Parquet files, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalq_core.cases.limits import MAX_CASES, MAX_DOCUMENT_BYTES, TOO_MANY
from evalq_core.cases.source import Row, Source

_BATCH_ROWS = 32
_BUFFER_BYTES = 1 << 20
_PANDAS_INDEX = "__index_level_0__"


def read_parquet(path: Path, source: Source) -> Iterator[Row]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise source.error("a Parquet file needs pyarrow: pip install 'evalq[parquet]'.") from None
    try:
        with ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            _check(file, source)
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, cells in enumerate(rows, 1):
                if isinstance(cells.get(_PANDAS_INDEX), int):
                    del cells[_PANDAS_INDEX]
                yield Row(f"row {number}", cells)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        problem = f"this is not a readable Parquet file ({str(error)[:200]}). Save it again."
        raise source.error(problem) from None


def _check(file: Any, source: Source) -> None:
    footer, names = file.metadata, file.schema_arrow.names
    if footer.num_rows > MAX_CASES:
        raise source.error(TOO_MANY)
    if len(set(names)) < len(names):
        raise source.error("two columns have the same name. Rename one.")
    groups = map(footer.row_group, range(footer.num_row_groups))
    if any(group.total_byte_size > MAX_DOCUMENT_BYTES for group in groups):
        raise source.error(
            f"a row group may unpack to {MAX_DOCUMENT_BYTES // 10**6} MB at most. "
            "Save the file with a smaller row_group_size."
        )
