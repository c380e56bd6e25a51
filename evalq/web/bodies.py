"""Reads the JSON in a request's body."""

import json
from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import AfterValidator, Field

from evalq_core.errors import InputError

MAX_DEPTH = 32


async def _body_of(request: Request) -> bytes:
    return await request.body()


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line of printable text")
    return text


RawBody = Annotated[bytes, Depends(_body_of)]
Name = Annotated[
    str,
    Field(min_length=1, max_length=255, description="One line of printable text."),
    AfterValidator(_one_line),
]


def read_object(body: bytes | str) -> dict[str, Any]:
    too_deep = InputError(f"The body is nested more than {MAX_DEPTH} levels deep.")
    try:
        document = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise InputError("The body is not JSON.") from None
    if not isinstance(document, dict):
        raise InputError("The body must be a JSON object.")
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(item, dict | list)
        ]
    if level:
        raise too_deep
    return document
