"""Lays out text. All of it is made inert here, so that no view can forget to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

from evalq.views.table import Row, Table
from evalq.views.text import Line, StyledText, clip, flat, inert, width_of, wrap

SCREEN_LINES = 24
_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}

# Given the width, and whether it is that of a screen.
_Block = Callable[[int, bool], Iterable[Line]]


class Page:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    def verbatim(self, text: str, style: str | None = None, label: str = "") -> None:
        """Adds a line that is neither wrapped nor cut, such as a command to copy."""
        self._blocks.append(
            lambda *_: [[StyledText(_spaced(label), "dim"), StyledText(inert(text), style)]]
        )

    def gap(self) -> None:
        self._blocks.append(_gap)

    def fit_screen(self) -> Self:
        """Gives up its last blank lines, if that lets the page fit one screen."""
        gaps = [at for at, block in enumerate(self._blocks) if block is _gap]
        excess = len(self.render().splitlines()) - SCREEN_LINES
        if 0 < excess <= len(gaps):
            for at in reversed(gaps[-excess:]):
                del self._blocks[at]
        return self

    def heading(self, text: str) -> None:
        self.gap()
        self.text(text, "bold")

    def text(self, text: str, style: str | None = None, label: str = "") -> None:
        """Adds a whole text, wrapped, with its later lines indented to clear the label."""
        label = _spaced(label)

        def lines(width: int, _: bool) -> Iterator[Line]:
            margin = label
            for paragraph in text.replace("\r\n", "\n").split("\n"):
                for line in wrap(inert(paragraph.expandtabs(4)), width - width_of(label)):
                    yield [StyledText(margin, "dim"), StyledText(line, style)]
                    margin = " " * width_of(label)

        self._blocks.append(lines)

    def excerpt(self, text: str, style: str | None = None, label: str = "", lines: int = 1) -> None:
        """Adds the first few lines of a text, which end in dots if there was more."""
        label, text = _spaced(label), flat(text).strip()

        def first_lines(width: int, _: bool) -> Iterator[Line]:
            room = width - width_of(label)
            wrapped = wrap(text[: 4 * room * lines], room)[: lines - 1]
            rest, margin = text, label
            for line in wrapped:
                yield [StyledText(margin, "dim"), StyledText(line, style)]
                rest, margin = rest[rest.find(line) + len(line) :].lstrip(), " " * width_of(label)
            if rest or not wrapped:
                yield [StyledText(margin, "dim"), StyledText(clip(rest, room), style)]

        self._blocks.append(first_lines)

    def table(
        self, rows: Iterable[Row], align: str, header: Sequence[str] = (), label: str = ""
    ) -> None:
        table, label = Table(rows, align, header), _spaced(label)

        def lines(width: int, on_screen: bool) -> Iterator[Line]:
            for at, line in enumerate(table.lines(width - len(label), on_screen)):
                yield [StyledText(" " * len(label) if at else label, "dim"), *line]

        self._blocks.append(lines)

    def render(self, width: int = 80, *, on_screen: bool = False, colour: bool = False) -> str:
        return "\n".join(
            "".join(_painted(cell) if colour else cell.text for cell in line).rstrip(" ")
            for block in self._blocks
            for line in block(width, on_screen)
        )


def _gap(*_: object) -> list[Line]:
    return [[]]


def _spaced(label: str) -> str:
    """So that a label which fills its margin does not run into the text."""
    return inert(label if not label or label.endswith(" ") else f"{label} ")


def _painted(cell: StyledText) -> str:
    if not cell.style or not cell.text.strip():
        return cell.text
    return f"\x1b[{_STYLES[cell.style]}m{cell.text}\x1b[0m"
