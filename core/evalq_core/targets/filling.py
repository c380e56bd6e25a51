"""Puts a case into a template."""

from copy import deepcopy
from typing import Any

from evalq_core.cases.case import Case, Message
from evalq_core.errors import CaseFailed
from evalq_core.jsontext import to_json
from evalq_core.spec.template import METADATA, fill_text, sole_placeholder


def messages_of(case: Case) -> list[Message]:
    if not (given := case.history or case.input):
        raise CaseFailed("The case has no input to answer.")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages = deepcopy(given)
    for message in messages:  # Providers refuse what is not OpenAI's.
        message.pop("is_error", None)
        message.pop("reasoning_content", None)
    return messages


def question_of(case: Case) -> str:
    """The user's last message."""
    asked = [each["content"] for each in messages_of(case) if each["role"] == "user"]
    return asked[-1] if asked else ""


def fill(template: str, case: Case) -> str:
    return fill_text(template, lambda name: _text_of(name, case))


def fill_json(template: Any, case: Case) -> Any:
    """A placeholder that stands alone keeps its value's type: a list of passages stays a list."""
    if isinstance(template, dict):
        return {key: fill_json(member, case) for key, member in template.items()}
    if isinstance(template, list):
        return [fill_json(member, case) for member in template]
    if not isinstance(template, str):
        return template
    name = sole_placeholder(template)
    return fill(template, case) if name is None else _value_of(name, case)


def _value_of(name: str, case: Case) -> Any:
    if name == "messages":
        return messages_of(case)
    if not name.startswith(METADATA):
        return getattr(case, name)
    return case.metadata.get(name.removeprefix(METADATA))


def _text_of(name: str, case: Case) -> str:
    value = _value_of(name, case)
    if value is None or isinstance(value, str):
        return value or ""
    if name == "context":
        return "\n\n".join(value)
    if name in ("input", "messages"):
        return "\n".join(f"{message['role']}: {message['content']}" for message in value)
    return to_json(value)
