"""Headers that a benchmark gives, and the ${VARIABLE} that stands for a secret in them."""

import os
import re
from collections.abc import Iterable, Mapping

from evalq_core.spec.address import names_a_secret

VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
LITERAL_SECRET = re.compile(r"(?i:bearer|basic) +[^$ ]|sk-[\w-]{16}")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


def check_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or not (value.isascii() and value.isprintable()):
            raise ValueError("must be plain names, each with one line of ASCII text.")
        if name.lower() in _FRAMING_HEADERS:
            raise ValueError(f"cannot set {name}, which follows from the request.")
        if LITERAL_SECRET.search(value) or (names_a_secret(name) and not VARIABLE.search(value)):
            raise ValueError(
                f"holds a secret in {name}, which would be stored with the run. Write "
                "${NAME} in its place, and set NAME in the worker's environment."
            )
    return headers


def variables_in(texts: Iterable[str], user: str) -> dict[str, str]:
    """The values of the texts' variables. A ValueError says which one `user` lacks."""
    names = {name for text in texts for name in VARIABLE.findall(text)}
    values = {name: os.environ.get(name, "").strip() for name in sorted(names)}
    for name, value in values.items():
        if not (value and value.isascii() and value.isprintable()):
            state = "is not one line of ASCII text" if value else "is not set"
            raise ValueError(
                f"{name}, which {user}, {state}. Set it in the environment or in a .env file, "
                "wherever the calls are made."
            )
    return values


def expand(text: str, variables: Mapping[str, str]) -> str:
    return VARIABLE.sub(lambda found: variables[found[1]], text).strip()
