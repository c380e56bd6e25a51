"""Guesses a text file's encoding, and reads its lines."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from evalq_core.cases.limits import MAX_CASE_CHARACTERS, TOO_LARGE
from evalq_core.cases.source import Source, quoted

# A character takes six when JSON escapes it.
_LONGEST_LINE = 6 * MAX_CASE_CHARACTERS
_SAMPLE_BYTES = 200_000
_CONTEXT_BYTES = 500
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "mac_roman", "cp850", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949", "cp950"),
)
ENCODING_FIX = 'Set `encoding` (--encoding), or save it as UTF-8 (in Excel, "CSV UTF-8").'


def guess_encoding(path: Path, source: Source) -> str:
    """The file's encoding according to chardet, with a warning unless it is Unicode."""
    import chardet

    sample = _sample(path)
    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=_CANDIDATES, compat_names=False
    )
    guess = found["encoding"] or "utf-8"
    if not guess.startswith(("ascii", "utf")):
        source.warn(f"not UTF-8, so it was read as {guess}. Do letters look wrong? {ENCODING_FIX}")
    return codec_named(guess, source)


def codec_named(name: str, source: Source) -> str:
    """Python's codec for an encoding. ASCII is read as UTF-8, and UTF-8 without its mark."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        problem = f"{quoted(name)} is no text encoding. Set `encoding` to one such as cp1252."
        raise source.error(problem) from None
    codec = codecs.lookup(name).name
    return "utf-8-sig" if codec in ("ascii", "utf-8") else codec


def read_lines(path: Path, encoding: str, source: Source) -> Iterator[str]:
    """Each line with its own ending. U+2028 and the like do not end a line."""
    number = 0
    with path.open(encoding=encoding, newline="") as file:
        try:
            while line := file.readline(_LONGEST_LINE):
                number += 1
                if len(line) == _LONGEST_LINE:
                    raise source.error(TOO_LARGE, f"line {number}")
                yield line
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # The decoder reads a block ahead.
                number += error.object.count(b"\n", 0, error.start)
            problem = f"this line is not {encoding.removesuffix('-sig').upper()}. {ENCODING_FIX}"
            raise source.error(problem, f"line {number + 1}") from None


def _sample(path: Path) -> bytes:
    """The first lines that are not plain ASCII, however far down, with some text above each."""
    sample, above = bytearray(), b""
    with path.open("rb") as file:
        while len(sample) < _SAMPLE_BYTES and (line := file.readline(_LONGEST_LINE)):
            if line.isascii() and b"\0" not in line:
                above = (above + line)[-_CONTEXT_BYTES:]
            else:
                sample += above + line
                above = b""
    return bytes(sample)
