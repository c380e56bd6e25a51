"""The requests and replies of the Responses API."""

import re

from evalq_core.cases.case import Message
from evalq_core.providers.api import Body, Completion
from evalq_core.providers.fields import as_object, as_objects, joined
from evalq_core.providers.openai.chat_completions import FILTERED
from evalq_core.spec.model import ModelSpec

PATH = "/responses"


def encode(
    spec: ModelSpec, system: str | None, messages: list[Message], schema: Body | None
) -> Body:
    return {
        "instructions": system,
        "input": [item for message in messages for item in _items(message)],
        "text": schema and {"format": {"type": "json_schema", **schema}},
        "reasoning": spec.reasoning_effort and {"effort": spec.reasoning_effort},
        "max_output_tokens": spec.max_output_tokens,
    }


def decode(body: Body) -> tuple[Completion, Body | None]:
    """The reply, and its error if it failed."""
    messages = [item for item in as_objects(body.get("output")) if item.get("type") == "message"]
    final = [message for message in messages if message.get("phase") != "commentary"]
    parts = [part for message in final for part in as_objects(message.get("content"))]
    status = body.get("status")
    reason = str(as_object(body.get("incomplete_details")).get("reason") or "").lower()
    filtered = FILTERED.search(reason) is not None
    failed = status in ("failed", "cancelled", "queued", "in_progress", "aborted")
    if reason and not filtered and not re.search("max|length", reason):
        failed, status = True, f"the reply was broken off: {reason}"
    completion = Completion(
        text=joined(parts, "output_text", "text"),
        refusal=joined(parts, "refusal", "refusal"),
        cut_off=status == "incomplete" and not filtered,
        filtered=filtered,
    )
    return completion, (as_object(body.get("error")) or {"message": status}) if failed else None


def _items(message: Message) -> list[Body]:
    """A message as this API's items, in which calls and their results stand apart."""
    text = message["content"]
    if "tool_call_id" in message:
        return [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}
        ]
    calls: list[Body] = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", ())
    ]
    said = {"type": "message", "role": message["role"], "content": text}
    return [said, *calls] if text or not calls else calls
