"""The requests and replies of the Responses API."""

from evalq_core.cases.case import Message
from evalq_core.providers.api import Body, Completion
from evalq_core.providers.openai.fields import as_object, as_objects, joined
from evalq_core.spec.model import ModelSpec

PATH = "/responses"


def encode(
    spec: ModelSpec, system: str | None, messages: list[Message], schema: Body | None
) -> Body:
    return {
        "instructions": system,
        "input": [{"type": "message", **message} for message in messages],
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
    filtered = as_object(body.get("incomplete_details")).get("reason") == "content_filter"
    failed = status in ("failed", "cancelled", "queued", "in_progress")
    completion = Completion(
        text=joined(parts, "output_text", "text"),
        refusal=joined(parts, "refusal", "refusal"),
        cut_off=status == "incomplete" and not filtered,
        filtered=filtered,
    )
    return completion, (as_object(body.get("error")) or {"message": status}) if failed else None
