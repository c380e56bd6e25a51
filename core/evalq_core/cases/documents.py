"""Retrieved passages, with the ids that a retriever gave them."""

import math
from collections.abc import Mapping
from typing import Any

from evalq_core.cases.transcript import Document

_TEXT_KEYS = ("text", "content", "page_content")
_ID_KEYS = ("id", "doc_id", "document_id")


def parse_document(item: Any) -> Document | None:
    """Text, or a retriever's document with its text or id under a usual name. Otherwise None."""
    if isinstance(item, str):
        return {"id": None, "text": item}
    text = next((t for key in _TEXT_KEYS if isinstance(t := _get(item, key), str)), None)
    ids = (_get(holder, key) for holder in (item, _get(item, "metadata")) for key in _ID_KEYS)
    id = next((str(each) for each in ids if each is not None and each != ""), None)
    if text is None and id is None:
        return None
    document: Document = {"id": id, "text": text or ""}
    if isinstance(score := _get(item, "score"), int | float) and abs(score) < math.inf:
        document["score"] = score
    return document


def identified_documents(items: Any) -> list[Document] | None:
    """The documents in a list of passages, or None unless all can be read and some have an id."""
    documents = [parse_document(item) for item in listed(items)]
    if None in documents or not any(each and each["id"] for each in documents):
        return None
    return [each for each in documents if each]


def listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _get(item: Any, key: str) -> Any:
    return item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)
