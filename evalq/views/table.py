"""Columns that line up, and give way where they can when there is too little room."""

from collections.abc import Iterable, Iterator, Sequence

from evalq.views.text import SHORTEST, Line, StyledText, clip, flat, width_of, wrap

# A row that is a single text is a remark on the row above.
Row = Sequence[str | StyledText] | str

_GAP = "  "
_SHORTEST_TITLE = 6
_END_OF_NAME = 4


class Table:
    """A table for the terminal. `align` has one mark for each column.

    `<` and `>` are never cut, though a screen may shorten the title of `>`. `~` is an excerpt,
    cut to fit. `=` is a name, cut in the middle, and only on a screen.
    """

    def __init__(self, rows: Iterable[Row], align: str, header: Sequence[str]) -> None:
        self._rows = [flat(r) if isinstance(r, str) else [_cell(c) for c in r] for r in rows]
        self._align = align
        self._titles = [flat(title) for title in header] or [""] * len(align)
        cells = [row for row in self._rows if not isinstance(row, str)]
        self._content = [
            max((width_of(row[at].text) for row in cells), default=0) for at in range(len(align))
        ]

    def lines(self, width: int, on_screen: bool) -> Iterator[Line]:
        widths = [
            max(size, width_of(title))
            for size, title in zip(self._content, self._titles, strict=True)
        ]
        room = width - len(_GAP) * (sum(map(bool, widths)) - 1)
        self._cut(widths, room, "~")
        if on_screen:
            self._shorten_titles(widths, room)
            self._cut(widths, room, "=")
        if any(self._titles):
            yield self._line(
                [StyledText(title, "dim") for title in self._titles_in(widths)], widths
            )
        for row in self._rows:
            if isinstance(row, str):
                yield from (
                    [StyledText(_GAP + line, "dim")] for line in wrap(row, width - len(_GAP))
                )
            else:
                yield self._line(row, widths)

    def _cut(self, widths: list[int], room: int, mark: str) -> None:
        for at in self._columns(mark):
            widths[at] = min(widths[at], max(SHORTEST, widths[at] - (sum(widths) - room)))

    def _shorten_titles(self, widths: list[int], room: int) -> None:
        """Widest first, for as long as they can be told apart."""
        open_ = self._columns(">")
        while open_ and sum(widths) > room:
            at = max(open_, key=widths.__getitem__)
            widths[at] -= 1
            too_short = widths[at] < max(self._content[at], _SHORTEST_TITLE)
            if too_short or len(set(self._titles_in(widths))) < len(set(self._titles)):
                widths[at] += 1
                open_.remove(at)

    def _titles_in(self, widths: list[int]) -> list[str]:
        return [
            title if width_of(title) <= size else f"{title[: size - 1]}."
            for title, size in zip(self._titles, widths, strict=True)
        ]

    def _columns(self, mark: str) -> list[int]:
        return [at for at, each in enumerate(self._align) if each == mark]

    def _line(self, row: Line, widths: list[int]) -> Line:
        line: Line = []
        for cell, size, mark in zip(row, widths, self._align, strict=True):
            if size:
                shown = StyledText(clip(cell.text, size, _END_OF_NAME * (mark == "=")), cell.style)
                padding = StyledText(" " * (size - width_of(shown.text)))
                line += [*([padding, shown] if mark == ">" else [shown, padding]), StyledText(_GAP)]
        return line


def _cell(given: str | StyledText) -> StyledText:
    text, style = (given, None) if isinstance(given, str) else given
    return StyledText(flat(text), style)
