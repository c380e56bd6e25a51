"""Which way a text reads.

A browser goes by the first letter, so an Arabic sentence that begins with a brand's Latin name is
laid out backwards. This goes by the share of words.
"""

from itertools import groupby
from typing import Literal

import regex

from evalq.web.pages.marking import Stretch

Direction = Literal["ltr", "rtl"]

# Under half, as right-to-left text borrows Latin words far more often than the reverse.
_RIGHT_TO_LEFT_SHARE = 0.4
_RIGHT_TO_LEFT = regex.compile(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]")
_LETTER = regex.compile(r"\p{L}")
_LINE = regex.compile(r"[^\n]*\n|[^\n]+")


def direction_of(text: str) -> Direction:
    if not _RIGHT_TO_LEFT.search(text):
        return "ltr"
    initials = [found[0] for word in text.split() if (found := _LETTER.search(word))]
    leftward = sum(bool(_RIGHT_TO_LEFT.match(letter)) for letter in initials)
    return "rtl" if leftward > _RIGHT_TO_LEFT_SHARE * len(initials) else "ltr"


def by_direction(stretches: list[Stretch]) -> list[tuple[Direction, list[Stretch]]]:
    """The text as blocks of whole lines that read the same way."""
    if not any(_RIGHT_TO_LEFT.search(stretch.text) for stretch in stretches):
        return [("ltr", stretches)]
    lines: list[list[Stretch]] = [[]]
    for stretch in stretches:
        pieces = _LINE.findall(stretch.text)
        for number, piece in enumerate(pieces, 1):
            ending = stretch.ending if number == len(pieces) else ()
            lines[-1].append(stretch._replace(text=piece, ending=ending))
            if piece.endswith("\n"):
                lines.append([])
    # A line with no letter, such as a figure, reads as the one before it does.
    current = direction_of("".join(stretch.text for stretch in stretches))

    def way(line: list[Stretch]) -> Direction:
        nonlocal current
        if _LETTER.search(text := "".join(stretch.text for stretch in line)):
            current = direction_of(text)
        return current

    return [
        (direction, [stretch for line in block for stretch in line])
        for direction, block in groupby(lines, way)
    ]
