"""Users' text in Markdown, where it must not format, link, mention anyone or close anything.

Backslashes do not stop GitHub and GitLab from linking `@name`, `#12` or an address. Only code
spans do.
"""

import re

from evalq.reports.wording import excerpt

_PIECE = re.compile(r"`(?P<code>[^`]+)`(?P<after>[.,;]?)(?= |$)|\S+")
_PLAIN_WORD = re.compile(
    r"\(?[^\W\d_]+(?:['_-][^\W\d_]+)*\d{0,2}[']?\)?[.,;:]?"
    r"|[(\[]?(?:p?[=<])?[-+]?\d[\d.,]{0,9}(?:e-\d+)?%?(?:\)[.,;:]?|\]\)?[.,;]?|[.,;:]?)"
    r"|[=<]"
)


def code(text: str, limit: int = 80) -> str:
    """One line as a code span. Not for tables, where a pipe would end the cell."""
    line = excerpt(text, limit)
    if not line:
        return "(empty)"
    if "`" not in line:
        return f"`{line}`"
    fence = "`" * (max(map(len, re.findall("`+", line))) + 1)
    return f"{fence} {line} {fence}"


def sentence(text: str, limit: int = 600) -> str:
    """Prose that may quote a user: any word that is not plainly a word or number becomes code."""

    def piece(found: re.Match[str]) -> str:
        if found["code"] and found["code"].strip():
            return code(found["code"], limit) + found["after"]
        if _PLAIN_WORD.fullmatch(found[0]) and "www." not in found[0].lower():
            return found[0]
        word = found[0].rstrip(".,;") or found[0]
        return code(word, limit) + found[0][len(word) :]

    return _PIECE.sub(piece, excerpt(text, limit))
