"""Writes a conversation, which evalq holds in OpenAI's Chat form, as Anthropic's messages."""

from evalq_core.cases.transcript import Message, parse_arguments
from evalq_core.jsontext import well_formed
from evalq_core.providers.api import Body
from evalq_core.spec.tools import Tool

SYSTEM_ROLES = ("system", "developer")


def encode_messages(messages: list[Message]) -> list[Body]:
    """System messages are left to the request's `system`. The API joins turns of one role."""
    return [_encode(message) for message in messages if message["role"] not in SYSTEM_ROLES]


def encode_tool(tool: Tool) -> Body:
    fields = tool.model_dump(exclude_none=True)
    fields["input_schema"] = fields.pop("parameters")
    return fields


def _encode(message: Message) -> Body:
    text = well_formed(message["content"])
    if message["role"] == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message.get("tool_call_id"),
            "content": text,
        }
        return {"role": "user", "content": [result]}
    calls = [
        {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": parse_arguments(call["function"]["arguments"]) or {},
        }
        for call in message.get("tool_calls", ())
    ]
    said = [{"type": "text", "text": text}] if text.strip() else []
    return {"role": message["role"], "content": [*said, *calls] if calls else text}
