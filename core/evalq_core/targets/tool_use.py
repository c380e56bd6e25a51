"""Tells a model's reply that is only text from one that has a transcript to keep."""

from typing import Any

from evalq_core.cases.messages import NotMessages, parse_messages


def calls_tools(messages: list[dict[str, Any]]) -> bool:
    """Whether messages in a provider's form hold a tool call that can be read."""
    try:
        return any("tool_calls" in message for message in parse_messages(messages).messages)
    except NotMessages:
        return False
