"""Token counts without a tokenizer, which differs by model and would need a download."""

import re

_UNSPACED = re.compile("[\u3040-\u9fff]")
_LETTERS_AND_SPACES = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ "
_NOT_ASCII = bytes(range(128, 256))


def estimate_tokens(text: str) -> int:
    """A high estimate of the tokens in prose, in any script. A provider may still refuse.

    Three letters make a token. A digit or a sign is often one by itself, and so are two bytes of
    a script that the vocabulary covers poorly.
    """
    encoded = text.encode(errors="replace")
    rest = encoded.translate(None, _LETTERS_AND_SPACES)
    signs = len(rest.translate(None, _NOT_ASCII))
    letters, foreign = len(encoded) - len(rest), len(rest) - signs
    return (letters + 2) // 3 + signs + (foreign + 1) // 2


def fewest_tokens(text: str) -> int:
    """A lower bound on a text's tokens: one a word, and one for three Chinese characters."""
    return len(text.split()) + len(_UNSPACED.findall(text)) // 3
