"""Picks the reader for a file."""

from collections.abc import Iterator
from pathlib import Path

from evalq_core.cases.delimited import read_delimited
from evalq_core.cases.encoding import codec_named, guess_encoding
from evalq_core.cases.json_files import read_json
from evalq_core.cases.source import Row, Source

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_FORMATS = "Save it as JSON Lines, JSON, CSV, TSV or xlsx."
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "a compressed file",
    b"%PDF-": "a PDF",
}


def read_file(path: Path, encoding: str | None, source: Source) -> Iterator[Row]:
    """The rows of a dataset's file, in any format that is read."""
    try:
        yield from _rows(path, encoding, source)
    except OSError as error:
        raise source.error(f"cannot be read ({error.strerror}). Check the path.") from None


def _rows(path: Path, encoding: str | None, source: Source) -> Iterator[Row]:
    if not path.is_file():
        problem = "this is not an ordinary file" if path.exists() else "there is no such file"
        raise source.error(f"{problem}. Give the path of a dataset.")
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(b"PK\x03\x04"):
        from evalq_core.cases.workbook import read_workbook

        return read_workbook(path, source)
    for signature, kind in _UNREADABLE.items():
        if start.startswith(signature):
            raise source.error(f"this is {kind}. {_FORMATS}")
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        raise source.error(f"a dataset cannot be YAML. {_FORMATS}")
    encoding = guess_encoding(path, source) if encoding is None else codec_named(encoding, source)
    text = start.decode(encoding, "replace").lstrip()
    if text.startswith("```"):
        raise source.error("remove the Markdown fence (```) above and below the data.", "line 1")
    if suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and text.startswith(("{", "["))):
        return read_json(path, encoding, text, source)
    return read_delimited(path, encoding, source)
