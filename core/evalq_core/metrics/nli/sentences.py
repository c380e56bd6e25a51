"""Splitting text into sentences that a model can read, losing nothing but white space."""

from collections.abc import Callable, Iterator

import regex
import sentencex

from evalq_core.jsontext import well_formed

Span = tuple[int, int]

# A line that starts in lower case carries on the one before, as in text taken from a PDF.
_LINE = regex.compile(r"(?:[^\n]++|\n(?=[ \t]*+\p{Ll}))++")
_LIST_NUMBER = regex.compile(r"(?<=(?:^[ \t]{0,8}|\. )\d{1,2})\.(?= )")
_BREAKS = (regex.compile(r"[.!?;:,]\s|[；：，、]"), regex.compile(r"\s"))


def sentence_spans(text: str) -> Iterator[Span]:
    # Each replacement here is one character for one, so positions hold.
    for line in _LINE.finditer(well_formed(text)):
        start, unwrapped = 0, _LIST_NUMBER.sub(")", regex.sub(r"[\r\n]", " ", line[0]))
        # The English rules also know the full stops of other scripts.
        for sentence in sentencex.segment("en", unwrapped):
            end = unwrapped.index(sentence, start) + len(sentence)
            yield from _trimmed(text, line.start() + start, line.start() + end)
            start = end
        yield from _trimmed(text, line.start() + start, line.end())


def fitted(text: str, span: Span, fits: Callable[[str], bool]) -> Iterator[Span]:
    """The span itself if it fits, or else its parts, halved at punctuation where there is any."""
    start, end = span
    if end - start == 1 or fits(text[start:end]):
        yield span
        return
    middle, reach = (start + end) // 2, (end - start) // 4
    for pattern in _BREAKS:
        if breaks := [at.end() for at in pattern.finditer(text, middle - reach, middle + reach)]:
            middle = breaks[(len(breaks) - 1) // 2]
            break
    for half in (*_trimmed(text, start, middle), *_trimmed(text, middle, end)):
        yield from fitted(text, half, fits)


def _trimmed(text: str, start: int, end: int) -> Iterator[Span]:
    part = text[start:end]
    if kept := len(part.strip()):
        start += len(part) - len(part.lstrip())
        yield start, start + kept
