"""Finding the sentences that speak of a statement, by the words that they share with it."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_RUN = regex.compile(rf"(\d+)|([{_UNSPACED}]+)|([^\P{{L}}{_UNSPACED}]+)")
_MARK = regex.compile(r"\p{M}")
# The start of a word stands in for its stem, in any language that inflects at the end.
_STEM_LETTERS = 5


def terms(text: str) -> set[str]:
    """Numbers, stems, and pairs of characters in scripts that have no spaces."""
    plain = _MARK.sub("", unicodedata.normalize("NFKD", text.casefold()))
    found: set[str] = set()
    for number, unspaced, word in _RUN.findall(plain):
        if unspaced:
            found.update(unspaced[at : at + 2] for at in range(max(1, len(unspaced) - 1)))
        else:
            found.add(number or word[:_STEM_LETTERS])
    return found


def shared(statement: str, text: str) -> float:
    """How much of the statement's wording the text has, from 0 to 1."""
    wanted = terms(statement)
    found = sum(_size(term) ** 2 for term in wanted & terms(text))
    return found / max(1, sum(_size(term) ** 2 for term in wanted))


class TermIndex:
    def __init__(self, sentences: Iterable[str]) -> None:
        self._holders: dict[str, set[int]] = defaultdict(set)
        self._count = 0
        for sentence in sentences:
            for term in terms(sentence):
                self._holders[term].add(self._count)
            self._count += 1

    def cover(self, statement: str) -> Iterator[int]:
        """Sentences by number, each adding the most of the statement's terms that are missing."""
        missing = sorted(term for term in terms(statement) if term in self._holders)
        while missing:
            gains: dict[int, float] = defaultdict(float)
            for term in missing:
                weight = _size(term) * math.log(1 + self._count / len(self._holders[term]))
                for number in self._holders[term]:
                    gains[number] += weight
            best = max(sorted(gains), key=gains.__getitem__)
            yield best
            missing = [term for term in missing if best not in self._holders[term]]


def _size(term: str) -> int:
    """Short words say little, in every language."""
    return min(len(term), _STEM_LETTERS)
