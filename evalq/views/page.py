"""Lays out text. All of it is made inert here, so that no view can forget to."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
# Control characters, marks that reorder or break a line, and lone surrogates.
_ACTIVE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_SPACING = re.compile(r"[ \t\r\n]+")
_GAP = "  "
_CUT = "..."
_SHORTEST_CELL = 12


class Cell(NamedTuple):
    text: str
    style: str | None = None


_Line = list[Cell]


class Page:
    def __init__(self) -> None:
        self._blocks: list[Callable[[int], Iterable[_Line]]] = []

    def verbatim(self, text: str, style: str | None = None) -> None:
        """Neither wrapped nor cut, as a command to copy must be."""
        self._blocks.append(lambda _: [[Cell(inert(text), style)]])

    def gap(self) -> None:
        self.verbatim("")

    def heading(self, text: str) -> None:
        self.gap()
        self.text(text, "bold")

    def text(self, text: str, style: str | None = None, label: str = "") -> None:
        """Wrapped and whole. Lines after the first are indented to clear the label."""
        label = inert(label)

        def lines(width: int) -> Iterator[_Line]:
            margin = label
            for paragraph in text.replace("\r\n", "\n").split("\n"):
                for line in _wrap(inert(paragraph.expandtabs(4)), width - _width(label)):
                    yield [Cell(margin, "dim"), Cell(line, style)]
                    margin = " " * _width(label)

        self._blocks.append(lines)

    def excerpt(self, text: str, style: str | None = None, label: str = "") -> None:
        """One line, which ends in dots if there was more."""
        label = inert(label)
        self._blocks.append(
            lambda width: [
                [Cell(label, "dim"), Cell(_clip(_flat(text), width - _width(label)), style)]
            ]
        )

    def table(
        self,
        rows: Iterable[Sequence[str | Cell]],
        *,
        header: Sequence[str] = (),
        align: str = "",
        indent: int = 0,
    ) -> None:
        """`align` has a mark a column: `<`, `>`, or `~` for text that may be cut to fit."""
        cells = [[Cell(inert(title), "dim") for title in header]] if header else []
        cells += [[_cell(given) for given in row] for row in rows]
        self._blocks.append(lambda width: _table(cells, align, indent, width))

    def render(self, width: int = 80, colour: bool = False) -> str:
        return "\n".join(
            "".join(_painted(cell) if colour else cell.text for cell in line).rstrip(" ")
            for block in self._blocks
            for line in block(width)
        )


def inert(text: str) -> str:
    """The text with each character that a terminal would act on spelt out, as in `\\x1b`."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def _flat(text: str) -> str:
    return inert(_SPACING.sub(" ", text))


def _cell(given: str | Cell) -> Cell:
    return Cell(_flat(given)) if isinstance(given, str) else Cell(_flat(given.text), given.style)


def _painted(cell: Cell) -> str:
    if not cell.style or not cell.text.strip():
        return cell.text
    return f"\x1b[{_STYLES[cell.style]}m{cell.text}\x1b[0m"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _pieces(text: str, width: int) -> list[str]:
    if _width(text) <= width:
        return [text]
    from rich.cells import chop_cells

    return chop_cells(text, width)


def _clip(text: str, width: int) -> str:
    width = max(width, _SHORTEST_CELL)
    if _width(text) <= width:
        return text
    return _pieces(text[: 4 * width], width - len(_CUT))[0].rstrip() + _CUT


def _wrap(text: str, width: int) -> list[str]:
    width = max(width, _SHORTEST_CELL)
    lines = textwrap.wrap(text, width, break_on_hyphens=False) or [""]
    return [piece for line in lines for piece in _pieces(line, width)]


def _table(rows: list[_Line], align: str, indent: int, width: int) -> Iterator[_Line]:
    widths = [max(_width(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    align = align.ljust(len(widths), "<")
    room = width - indent - len(_GAP) * (len(widths) - 1)
    elastic = [at for at in range(len(widths)) if align[at] == "~"]
    for at in elastic:
        widths[at] = min(widths[at], max(room, _SHORTEST_CELL))
    while elastic and sum(widths) > room:
        widest = max(elastic, key=widths.__getitem__)
        if widths[widest] <= _SHORTEST_CELL:
            break
        widths[widest] -= 1
    for row in rows:
        line = [Cell(" " * indent)]
        for cell, size, mark in zip(row, widths, align, strict=False):
            shown = Cell(_clip(cell.text, size), cell.style)
            padding = Cell(" " * (size - _width(shown.text)))
            line += [padding, shown] if mark == ">" else [shown, padding]
            line.append(Cell(_GAP))
        yield line
