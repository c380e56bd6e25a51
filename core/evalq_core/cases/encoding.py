"""Which encoding a text file is in, and its lines."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from evalq_core.cases.limits import MAX_CASE_CHARACTERS, TOO_LARGE
from evalq_core.cases.source import Source

_CHUNK = 1 << 18
# A character takes six when JSON escapes it.
_LONGEST_LINE = 6 * MAX_CASE_CHARACTERS
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WESTERN = ("cp1252", "mac_roman", "cp850")
_OTHERS = ["cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256"]
_OTHERS += ["cp932", "gb18030", "cp949", "cp950"]
_WESTERN_LETTERS = "àâäãåáæçéèêëíìîïñóòôöõøœúùûüß"
# What Western text does not hold: rare signs, a capital or a sign inside a word, piles of accents.
_ODD = re.compile(
    f"[^\\x00-\\x7f{_WESTERN_LETTERS}{_WESTERN_LETTERS.upper()}€£«»‘’“”„–—…°ºª¿¡§©®™•×²³½µ\xa0]"
    f"|(?<=[a-z])[{_WESTERN_LETTERS[:-1].upper()}]"
    "|(?<=[a-z])[€£«»‘“”„…°ºª¿¡§©®™•×²³½](?=[a-z])"
    "|[À-ÿ]{4}"
)
_SAVE_AS_UTF8 = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'


def marked_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, when a byte-order mark or the zero bytes among the first say so."""
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    even, odd = start[0:64:2], start[1:64:2]
    if odd.count(0) > len(odd) / 2 and not even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and not odd.count(0):
        return "utf-16-be"
    return None


def detect_encoding(path: Path, source: Source) -> str:
    with path.open("rb") as file:
        marked = marked_encoding(file.read(64))
    if marked:
        return marked
    if _is_utf8(path):
        return "utf-8-sig"
    guess = _guess(_sample(path, source))
    if guess is None:
        raise source.error(f"this is not text in an encoding that can be told. {_SAVE_AS_UTF8}")
    source.warn(f"not UTF-8, so it was read as {guess}. Do its letters look wrong? {_SAVE_AS_UTF8}")
    return guess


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
        except UnicodeError:
            problem = f"the text is not valid {encoding}. {_SAVE_AS_UTF8}"
            raise source.error(problem, f"line {number + 1} or soon after") from None


def _is_utf8(path: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with path.open("rb") as file:
        try:
            while chunk := file.read(_CHUNK):
                decoder.decode(chunk)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return True


def _sample(path: Path, source: Source) -> bytes:
    """The first lines that are not UTF-8. Refuses a file whose other lines clearly are."""
    sample = bytearray()
    first_bad = valid = invalid = 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
            if line.isascii():
                continue
            text = line.decode("utf-8", "ignore")
            broken = len(line) - len(text.encode())
            valid += len(text) - len(text.encode("ascii", "ignore"))
            invalid += broken
            if broken:
                first_bad = first_bad or number
                if len(sample) < _CHUNK:
                    sample += line
            elif len(line) - len(text) > 1 or not invalid:
                # A whole line of valid UTF-8 seldom happens by chance.
                valid += len(line)
    if valid >= invalid:
        problem = f"this line is not UTF-8, though the file seems to be. {_SAVE_AS_UTF8}"
        raise source.error(problem, f"line {first_bad}")
    return bytes(sample)


def _guess(sample: bytes) -> str | None:
    if b"\0" in sample:
        return None
    # Statistical detection confuses the Western code pages on short files, so they go first.
    oddities = {name: len(_ODD.findall(sample.decode(name, "replace"))) for name in _WESTERN}
    western = min(_WESTERN, key=oddities.__getitem__)
    accented = len(sample) - len(sample.decode("ascii", "ignore"))
    if oddities[western] <= accented / 20:
        return western

    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=[western, *_OTHERS]).best()
    return best.encoding if best else None
