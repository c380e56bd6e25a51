"""SQuAD's normalisation of an answer, carried over to every script."""

import string

import regex

from evalq_core.cases.text import folded

# Scripts that put no space between words. Each of their characters counts as a token.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"

_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]+")
_ARTICLE = regex.compile(r"\b(?:a|an|the)\b")
_TOKEN = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+")
_FIGURE = regex.compile(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*")
_THOUSANDS_COMMA = regex.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_WORD_CHARACTER = regex.compile(rf"(?![{UNSPACED}])\w")


def tokens(text: str) -> list[str]:
    """A text's normalised words: on ASCII, the very tokens of SQuAD's evaluation script."""
    found: list[str] = _TOKEN.findall(_ARTICLE.sub(" ", _PUNCTUATION.sub("", folded(text))))
    return found


def essence(text: str) -> tuple[list[str], list[str]]:
    """A text's words and figures. Tokens alone make 1.5 equal 15, -3 equal 3, and "A" nothing."""
    plain = folded(text).replace("−", "-")
    figures = _FIGURE.findall(_THOUSANDS_COMMA.sub("", plain))
    words = tokens(plain) or [plain.strip(string.punctuation) or plain]
    return words, [figure.replace(",", ".") for figure in figures]


def holds_words(text: str, phrase: str) -> bool:
    """Whether the phrase occurs without starting or ending inside a word."""
    start = text.find(phrase)
    while start >= 0 and (_inside_a_word(text, start) or _inside_a_word(text, start + len(phrase))):
        start = text.find(phrase, start + 1)
    return start >= 0


def _inside_a_word(text: str, position: int) -> bool:
    return position > 0 and all(_WORD_CHARACTER.match(text, at) for at in (position - 1, position))
