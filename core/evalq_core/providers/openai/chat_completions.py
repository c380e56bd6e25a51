"""The requests and replies of the Chat Completions API."""

from evalq_core.cases.case import Message
from evalq_core.providers.api import Body, Completion
from evalq_core.providers.openai.fields import as_object, as_objects, joined
from evalq_core.spec.model import ModelSpec

PATH = "/chat/completions"


def encode(
    spec: ModelSpec, system: str | None, messages: list[Message], schema: Body | None, newer: bool
) -> Body:
    """The fields of a request. `newer` picks the name of the output limit."""
    return {
        "messages": [{"role": "system", "content": system}, *messages] if system else messages,
        "response_format": schema and {"type": "json_schema", "json_schema": schema},
        "reasoning_effort": spec.reasoning_effort,
        "max_completion_tokens" if newer else "max_tokens": spec.max_output_tokens,
    }


def decode(body: Body) -> tuple[Completion, Body | None]:
    """The reply, and its error if it failed."""
    choice = next(iter(as_objects(body["choices"])), {})
    message, finish = as_object(choice.get("message")), choice.get("finish_reason")
    content, refusal = message.get("content"), message.get("refusal")
    completion = Completion(
        text=content if isinstance(content, str) else joined(as_objects(content), "text", "text"),
        refusal=refusal if isinstance(refusal, str) else None,
        cut_off=finish in ("length", "model_length"),
        filtered=finish == "content_filter",
    )
    failed = finish == "error"
    return completion, (as_object(choice.get("error")) or {"message": finish}) if failed else None
