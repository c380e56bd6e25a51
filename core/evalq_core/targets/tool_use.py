"""The tool calls in a model's reply, and in the conversation that it is sent."""

from typing import Any

from evalq_core.cases.messages import NotMessages, parse_messages
from evalq_core.cases.transcript import Message, tool_calls_of

NOT_RUN = "(The tool was not run, so there is no result.)"


def calls_tools(messages: list[dict[str, Any]]) -> bool:
    """Whether messages in a provider's form hold a tool call that can be read."""
    try:
        return any("tool_calls" in message for message in parse_messages(messages).messages)
    except NotMessages:
        return False


def ready_to_send(messages: list[Message]) -> list[Message]:
    """The conversation as providers require it: each call has its own id, and its result next."""
    calls = tool_calls_of(messages)
    moved = {call.answered_at for call in calls}
    waiting = iter(calls)
    sent: list[Message] = []
    ids: set[str] = set()
    for position, message in enumerate(messages):
        if "tool_calls" not in message:
            sent += [message] * (position not in moved)
            continue
        asking = message.copy()
        asking["tool_calls"] = []
        sent.append(asking)
        for written, call in zip(message["tool_calls"], waiting, strict=False):
            id = call.id if call.id and call.id not in ids else f"{call.id}_{len(ids)}"
            ids.add(id)
            asking["tool_calls"].append({**written, "id": id})
            result = NOT_RUN if call.result is None else call.result
            sent.append({"role": "tool", "tool_call_id": id, "content": result})
    return sent
