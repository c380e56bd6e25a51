"""Finds the sentences of an answer that a judge's claims leave out."""

from collections import Counter

from evalq_core.metrics.nli.sentences import sentence_spans
from evalq_core.metrics.text.words import tokens

_FEWEST_WORDS = 3
_STEM = 5
_COVERED_SHARE = 0.4


def uncovered_sentences(answer: str, claims: list[str]) -> list[str]:
    """The statements of which the claims repeat few words.

    A sentence is known by the words that no other has, since most share their subject.
    """
    sentences = {answer[start:end]: None for start, end in sentence_spans(answer)}
    stems = {sentence: _stems(sentence) for sentence in sentences}
    uses = Counter(stem for each in stems.values() for stem in each)
    claimed = _stems(" ".join(claims))
    uncovered = []
    for sentence, all_stems in stems.items():
        if len(tokens(sentence)) < _FEWEST_WORDS or sentence.endswith(("?", "？", "؟", ":", "：")):
            continue
        own = {stem for stem in all_stems if uses[stem] == 1} or all_stems
        if len(own & claimed) < _COVERED_SHARE * len(own):
            uncovered.append(sentence)
    return uncovered


def _stems(text: str) -> set[str]:
    """Short words of the Latin alphabet are left out: most are pronouns and the like."""
    return {
        word[:_STEM]
        for word in tokens(text)
        if len(word) > 3 or not (word.isascii() and word.isalpha())
    }
