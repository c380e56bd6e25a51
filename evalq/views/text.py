"""Text as a terminal shows it: made inert, measured in cells, wrapped and cut."""

import re
import textwrap
from typing import NamedTuple

SHORTEST = 12

# Control characters, marks that reorder or break a line, and lone surrogates.
_ACTIVE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_SPACING = re.compile(r"[ \t\r\n]+")
_DOTS = "..."


class StyledText(NamedTuple):
    text: str
    style: str | None = None


Line = list[StyledText]


def inert(text: str) -> str:
    """The text with each character that a terminal would act on spelt out, as in `\\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def flat(text: str) -> str:
    return inert(_SPACING.sub(" ", text))


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def clip(text: str, width: int, keep_end: int = 0) -> str:
    """Shortens a text with dots, keeping its last `keep_end` characters after them."""
    width = max(width, SHORTEST)
    if width_of(text) <= width:
        return text
    end = text[len(text) - keep_end :]
    start = _pieces(text[: 4 * width], max(2, width - len(_DOTS) - width_of(end)))[0]
    return f"{start.rstrip()}{_DOTS}{end}"


def wrap(text: str, width: int) -> list[str]:
    width = max(width, SHORTEST)
    lines = textwrap.wrap(text, width, break_on_hyphens=False) or [""]
    return [piece for line in lines for piece in _pieces(line, width)]


def _pieces(text: str, width: int) -> list[str]:
    if text.isascii():
        return [text[at : at + width] for at in range(0, len(text) or 1, width)]
    from rich.cells import chop_cells

    return chop_cells(text, width)
