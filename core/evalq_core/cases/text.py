"""The forms in which a case's text is compared, searched and grouped."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import regex

from evalq_core.jsontext import to_json, well_formed

NO_VALUE = "(none)"
_QUOTE_MARKS = dict.fromkeys("‘’‚‛ʼ", "'") | dict.fromkeys("“”„‟«»", '"')
# Normalising sorts each run of accents in quadratic time, so a long run is parted, as in UAX 15.
_LONG_RUN_OF_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{30}(?=[\p{M}\uff9e\uff9f])")


def folded(text: str, *, case_sensitive: bool = False) -> str:
    """The text without its differences of encoding, width, spacing, quote marks and case."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _LONG_RUN_OF_MARKS.sub("\\g<0>\u034f", text))
    for mark, plain in _QUOTE_MARKS.items():  # Many times quicker than `translate`.
        text = text.replace(mark, plain)
    return " ".join((text if case_sensitive else text.casefold()).split())


def slice_label(metadata: Mapping[str, Any], column: str) -> str:
    """The name of the slice that a case falls in, when cases are grouped by the column."""
    value = metadata.get(column)
    if value is None or value == "":
        return NO_VALUE
    return well_formed(value) if isinstance(value, str) else to_json(value)
