"""Picks the reader for a file."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from evalq_core.cases.delimited import read_delimited
from evalq_core.cases.encoding import codec_named, guess_encoding
from evalq_core.cases.json_files import read_json
from evalq_core.cases.limits import MAX_UNPACKED_BYTES
from evalq_core.cases.parquet import read_parquet
from evalq_core.cases.source import Row, Source

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_FORMATS = "Save it as JSON Lines, JSON, CSV, TSV, xlsx or Parquet."
_GZIP = b"\x1f\x8b"
_TAR = b"ustar"
_TAR_OFFSET = 257
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
    _GZIP: "a file that was compressed twice",
    b"\x28\xb5\x2f\xfd": "a zstd file",
    b"\xfd7zXZ": "an xz file",
    b"BZh91AY": "a bzip2 file",
    b"version https://git-lfs": "a Git LFS pointer, and not the data that `git lfs pull` fetches",
    b"%PDF-": "a PDF",
}


def read_file(path: Path, encoding: str | None, source: Source) -> Iterator[Row]:
    """The rows of a dataset's file, in any format that is read."""
    try:
        yield from _rows(path, encoding, source)
    except OSError as error:
        raise source.error(f"cannot be read ({error.strerror}). Check the path.") from None


def _unpacked_rows(path: Path, encoding: str | None, source: Source) -> Iterator[Row]:
    """Unpacks to a temporary file, since the readers go through a file more than once."""
    with TemporaryDirectory() as folder:
        unpacked = Path(folder, f"cases{Path(path.stem).suffix}")
        try:
            with gzip.open(path) as packed, unpacked.open("wb") as file:
                while chunk := packed.read(1 << 20):
                    if file.tell() + len(chunk) > MAX_UNPACKED_BYTES:
                        limit = f"{MAX_UNPACKED_BYTES // 10**6:,} MB"
                        raise source.error(f"it may unpack to {limit} at most. Unpack it first.")
                    file.write(chunk)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise source.error("this gzip file is damaged or cut short. Fetch it again.") from None
        yield from _rows(unpacked, encoding, source, is_unpacked=True)


def _rows(
    path: Path, encoding: str | None, source: Source, is_unpacked: bool = False
) -> Iterator[Row]:
    if not path.is_file():
        problem = "this is not an ordinary file" if path.exists() else "there is no such file"
        raise source.error(f"{problem}. Give the path of a dataset.")
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(_GZIP) and not is_unpacked:
        return _unpacked_rows(path, encoding, source)
    if start.startswith(b"PAR1"):
        return read_parquet(path, source)
    if start.startswith(_TAR, _TAR_OFFSET) and b"\0" in start:
        raise source.error("this is a tar archive. Unpack it, and name the files in it.")
    if start.startswith(b"PK\x03\x04"):
        from evalq_core.cases.workbook import read_workbook

        return read_workbook(path, source)
    for signature, kind in _UNREADABLE.items():
        if start.startswith(signature):
            raise source.error(f"this is {kind}. {_FORMATS}")
    suffix = path.suffix.lower()
    encoding = guess_encoding(path, source) if encoding is None else codec_named(encoding, source)
    text = start.decode(encoding, "replace").lstrip()
    if text.startswith("```"):
        raise source.error("remove the Markdown fence (```) above and below the data.", "line 1")
    if suffix in (".yaml", ".yml"):
        from evalq_core.cases.yaml_files import read_yaml_cases

        return read_yaml_cases(path, encoding, source)
    if suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and text.startswith(("{", "["))):
        return read_json(path, encoding, text, source)
    return read_delimited(path, encoding, source)
