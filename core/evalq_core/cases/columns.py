"""Which column fills which field of a case."""

import re
import unicodedata
from functools import lru_cache

# When a row has two names for one field, the earlier one here is used.
NAMES = {
    "id": ("id",),
    "input": ("input", "inputs", "user_input", "question", "query"),
    "context": ("retrieval_context", "retrieved_contexts", "context", "contexts", "contexte"),
    "expected": (
        "expected",
        "expected_output",
        "reference",
        "ground_truth",
        "ground_truths",
        "target",
        "attendu",
    ),
    "output": ("output", "actual_output", "response", "reponse", "answer"),
}
NAME_THE_COLUMNS = (
    "Name the columns input, context, expected and output (question, reference, response and"
    " other usual names work too), or say which is which, as in --column input=NAME."
)
# LangSmith's tables have a column for each key of an example's inputs and outputs.
FLATTENED = re.compile(r"(input|output|reference)s?[._ ](.+)", re.IGNORECASE)
_FIELDS = {
    name.replace("_", ""): (field, rank)
    for field, names in NAMES.items()
    for rank, name in enumerate(names)
}
_PANDAS_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?")


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """The name without case, accents, spaces, underscores, hyphens or invisible characters."""
    letters = unicodedata.normalize("NFKD", column[:200]).casefold()
    ignored = ("Mn", "Cf", "Cc", "Zs", "Pc", "Pd")
    return "".join(letter for letter in letters if unicodedata.category(letter) not in ignored)


def field_of(column: str) -> str | None:
    found = _FIELDS.get(plain_name(column))
    return found[0] if found else None


def rank_of(column: str) -> int:
    return _FIELDS[plain_name(column)][1]


def is_unnamed(column: str) -> bool:
    return _PANDAS_INDEX.fullmatch(column) is not None
