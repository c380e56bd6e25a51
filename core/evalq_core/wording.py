"""Phrases that messages share."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any


def count(number: int, noun: str) -> str:
    """A number with its noun: `1 case` or `1,200 cases`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def did_you_mean(word: str, known: Iterable[str], quote: str = "'", cutoff: float = 0.6) -> str:
    """Suggests the known name that is closest to a misspelt one. Empty if none is close."""
    close = get_close_matches(word[:100], list(known), n=1, cutoff=cutoff)
    return f"Did you mean {quote}{close[0]}{quote}?" if close else ""


def validation_message(detail: Mapping[str, Any]) -> str:
    """One of pydantic's errors as `place: what is wrong`."""
    place = ".".join(str(key)[:100] for key in detail["loc"])
    message: str = detail["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
