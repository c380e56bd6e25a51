"""A retrieved passage, as a target returns it or a dataset records it."""

from collections.abc import Mapping
from typing import Any

_TEXT_KEYS = ("text", "content", "page_content", "pageContent")


def passage_text(item: Any) -> str | None:
    """Text, or what a retriever's document holds under one of the usual names."""
    if isinstance(item, str):
        return item
    for key in _TEXT_KEYS:
        text = item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)
        if isinstance(text, str):
            return text
    return None
