"""Marks stretches of a text: the words that differ from another, or a judge's evidence."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import regex
from rapidfuzz.distance import Indel

from evalq_core.metrics.text.words import UNSPACED

# Lining two texts up takes time and memory in proportion to the product of their lengths.
MOST_WORDS = 10_000
# What a clipped text keeps on each side of a mark, in characters.
_AROUND_A_MARK = 150

_WORD = regex.compile(rf"(?V1)[\w--[{UNSPACED}]]+(?:[.,'’][\w--[{UNSPACED}]]+)*|\S\p{{M}}*")


class Stretch(NamedTuple):
    """A piece of text, with the numbers of the `marks` that cover it and those `ending` in it.

    With `left_out`, it stands in for so many characters that are not shown.
    """

    text: str
    marks: tuple[int, ...] = ()
    ending: tuple[int, ...] = ()
    left_out: int = 0


class WordDiff(NamedTuple):
    """Two texts with their differences marked. With `too_long`, nothing is marked."""

    before: list[Stretch]
    after: list[Stretch]
    too_long: bool = False


def word_diff(before: str, after: str) -> WordDiff:
    """The words that differ between two texts. Where there are no spaces, the characters."""
    old, new = _words(before), _words(after)
    if old is None or new is None:
        return WordDiff([Stretch(before)], [Stretch(after)], too_long=before != after)
    numbers: dict[str, int] = {}
    edits = Indel.opcodes(
        [numbers.setdefault(before[start:end], len(numbers)) for start, end in old],
        [numbers.setdefault(after[start:end], len(numbers)) for start, end in new],
    )
    changes = [edit for edit in edits if edit.tag != "equal"]
    return WordDiff(
        _with_changes(before, old, ((edit.src_start, edit.src_end) for edit in changes)),
        _with_changes(after, new, ((edit.dest_start, edit.dest_end) for edit in changes)),
    )


def mark_quotes(passages: Sequence[str], quotes: Mapping[int, list[str]]) -> list[list[Stretch]]:
    """Marks where each numbered quote first occurs. Quotes may overlap, and may span passages."""
    gap = "\n\n"
    whole = gap.join(passages)
    spans = [
        (start, start + len(quote), number)
        for number, texts in quotes.items()
        for quote in texts
        if quote and (start := whole.find(quote)) >= 0
    ]
    marked, offset = [], 0
    for passage in passages:
        end = offset + len(passage)
        inside = [
            (max(first, offset) - offset, min(last, end) - offset, number)
            for first, last, number in spans
            if first < end and last > offset
        ]
        marked.append(_cut_at(passage, inside))
        offset = end + len(gap)
    return marked


def clip(stretches: list[Stretch], limit: int | None) -> tuple[list[Stretch], int]:
    """What fits in `limit` characters, and the number that are left out after it.

    Unmarked text before a mark gives way first, so that a late change is still seen.
    """
    if limit is None:
        return stretches, 0
    last_mark = max((at for at, stretch in enumerate(stretches) if stretch.marks), default=-1)
    crowds_a_mark = sum(len(stretch.text) for stretch in stretches[: last_mark + 1]) > limit
    kept, room = [], limit
    for at, stretch in enumerate(stretches):
        text, middle = stretch.text, len(stretch.text) - 2 * _AROUND_A_MARK
        gives_way = crowds_a_mark and at < last_mark and not stretch.marks
        if gives_way and middle > 0 and room > 2 * _AROUND_A_MARK:
            head, tail = Stretch(text[:_AROUND_A_MARK]), Stretch(text[-_AROUND_A_MARK:])
            kept += [head, Stretch("…", left_out=middle), tail]
            room -= 2 * _AROUND_A_MARK
            continue
        if room > 0:
            kept.append(stretch._replace(text=text[:room]))
        room -= len(text)
    return kept, max(0, -room)


def _words(text: str) -> list[tuple[int, int]] | None:
    spans: list[tuple[int, int]] = []
    for found in _WORD.finditer(text):
        if len(spans) == MOST_WORDS:
            return None
        spans.append(found.span())
    return spans


def _with_changes(
    text: str, words: list[tuple[int, int]], changed: Iterable[tuple[int, int]]
) -> list[Stretch]:
    stretches, done = [], 0
    for first, stop in changed:
        if first < stop:
            start, end = words[first][0], words[stop - 1][1]
            stretches += [Stretch(text[done:start]), Stretch(text[start:end], (1,))]
            done = end
    return [*stretches, Stretch(text[done:])]


def _cut_at(text: str, spans: list[tuple[int, int, int]]) -> list[Stretch]:
    edges = sorted({0, len(text), *(edge for span in spans for edge in span[:2])})
    return [
        Stretch(
            text[start:end],
            tuple(sorted({number for first, last, number in spans if first <= start < last})),
            tuple(sorted({number for _, last, number in spans if last == end})),
        )
        for start, end in pairwise(edges)
    ]
