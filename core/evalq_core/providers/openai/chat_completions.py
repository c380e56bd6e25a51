"""The requests and replies of the Chat Completions API."""

import re

from evalq_core.cases.case import Message
from evalq_core.providers.api import Body, Completion
from evalq_core.providers.fields import as_object, as_objects, joined
from evalq_core.spec.model import ModelSpec

PATH = "/chat/completions"
FILTERED = re.compile(
    r"content_filter|safety|recitation|blocklist|prohibited|spii|guardrail|sensitive|moderat"
)
_BROKEN_OFF = re.compile(r"error|abort|insufficient|cancel|time_?out|interrupt|fail|overload")
_CUT_OFF = (
    "length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded",
)  # fmt: skip
_FINISHED = (
    "", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "completed",
    "tool_calls", "tool_use", "function_call", "refusal",
)  # fmt: skip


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
    reason = finish.lower() if isinstance(finish, str) else ""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    completion = Completion(
        text=content if isinstance(content, str) else joined(as_objects(content), "text", "text"),
        reasoning=reasoning if isinstance(reasoning, str) else None,
        refusal=refusal if isinstance(refusal, str) else None,
        cut_off=reason in _CUT_OFF,
        filtered=FILTERED.search(reason) is not None,
    )
    if (error := as_object(choice.get("error"))) or _BROKEN_OFF.search(reason):
        return completion, error or {"message": f"the reply was broken off: {finish}"}
    if reason not in _FINISHED and not (completion.cut_off or completion.filtered):
        completion.notes = (
            f"ended replies with the unknown finish reason {reason[:60]!r}. "
            "They were taken as whole.",
        )
    return completion, None
