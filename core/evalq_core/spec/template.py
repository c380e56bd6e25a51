"""Placeholders, filled in one pass so that braces in a case's own text arrive unchanged."""

import re
from collections.abc import Callable, Iterator
from typing import Any

FIELDS = ("input", "context", "messages", "id")
METADATA = "metadata."

_NAME = r"metadata\.[^{}]+|[^\W\d][\w.]*"
_PLACEHOLDER = re.compile(rf"\{{\{{ *(?P<escaped>{_NAME}) *\}}\}}|\{{(?P<name>{_NAME})\}}")


def placeholders(template: Any) -> set[str]:
    """The names used in a text, or in the texts of a JSON value."""
    found = (match for text in _texts(template) for match in _PLACEHOLDER.finditer(text))
    return {match["name"] for match in found if match["name"]}


def check_template(template: Any) -> Any:
    """Checks a template's placeholders. Its ValueError follows the setting's name."""
    names = placeholders(template)
    for name in sorted(names):
        if name not in FIELDS and not name.startswith(METADATA):
            raise ValueError(
                f"has the unknown placeholder {{{name}}}. Use {{input}}, {{context}}, {{messages}} "
                f"or {{id}}; {{metadata.{name}}} for a column of your own; or {{{{{name}}}}} to "
                "keep the braces."
            )
    if not names - {"context"}:
        raise ValueError("never asks the question. Put {input} in it, with single braces.")
    return template


def fill_text(template: str, text_of: Callable[[str], str]) -> str:
    return _PLACEHOLDER.sub(
        lambda match: text_of(match["name"]) if match["name"] else match[0][1:-1], template
    )


def sole_placeholder(text: str) -> str | None:
    match = _PLACEHOLDER.fullmatch(text)
    return match["name"] if match else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)
