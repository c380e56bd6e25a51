"""Finds a judge's quote in the context that it claims to come from."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

from evalq_core.jsontext import well_formed

_QUOTE_MARKS = "'\"`´‘’‚‛ʼ“”„‟«»‹›「」『』"
_ONE_QUOTE_MARK = str.maketrans(dict.fromkeys(_QUOTE_MARKS, "'"))


class QuoteFinder:
    def __init__(self, text: str) -> None:
        self._text = text

    def find(self, quote: str) -> str | None:
        """The source's own words, forgiving only spacing, case and the style of quote marks."""
        if quote.strip() and quote in self._text:
            return quote.strip()
        wanted = _bare(quote)
        for attempt in (wanted, wanted.strip("'")):
            if attempt and (start := self._bare_text.find(attempt)) >= 0:
                first = bisect_right(self._ends, start)
                last = bisect_right(self._ends, start + len(attempt) - 1)
                return self._text[first : last + 1]
        return None

    @cached_property
    def _bare_text(self) -> str:
        return _bare(self._text)

    @cached_property
    def _ends(self) -> list[int]:
        """Where each character of the text ends in the bare text."""
        lengths = {character: len(_bare(character)) for character in set(self._text)}
        return list(accumulate(map(lengths.__getitem__, self._text)))


def _bare(text: str) -> str:
    return "".join(well_formed(text).translate(_ONE_QUOTE_MARK).casefold().split())
