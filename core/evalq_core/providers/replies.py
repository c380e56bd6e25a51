"""Reads a reply of either API. The SDK validates nothing, so any field may be anything."""

from dataclasses import dataclass
from typing import Any

from evalq_core.providers.call_context import Usage

_MOST_TOKENS = 10**9


@dataclass(frozen=True, slots=True)
class Output:
    """`text` is None when the model gave none. `failure` is the error of a failed response."""

    text: str | None = None
    refusal: str | None = None
    cut_off: bool = False
    filtered: bool = False
    failure: dict[str, Any] | None = None


def read_output(body: dict[str, Any]) -> Output:
    return _chat_output(body) if body.get("choices") else _responses_output(body)


def read_usage(reported: Any) -> Usage | None:
    """None unless the counts are there and make sense: no prompt is zero tokens long."""
    usage = _object(reported)
    asked = _count(usage, "input_tokens", "prompt_tokens")
    answered = _count(usage, "output_tokens", "completion_tokens")
    if not asked:
        return None
    inputs = _object(usage.get("input_tokens_details") or usage.get("prompt_tokens_details"))
    outputs = _object(usage.get("output_tokens_details") or usage.get("completion_tokens_details"))
    read = _count(inputs, "cached_tokens") or _count(usage, "prompt_cache_hit_tokens")
    # xAI and Gemini bill reasoning on top of the output count, which only the total shows.
    on_top = max(_count(usage, "total_tokens") - asked - answered, 0)
    return Usage(
        input_tokens=asked,
        output_tokens=answered + on_top,
        cache_read_tokens=min(read, asked),
        cache_write_tokens=min(_count(inputs, "cache_write_tokens"), max(asked - read, 0)),
        reasoning_tokens=min(_count(outputs, "reasoning_tokens") or on_top, answered + on_top),
    )


def reached_limit(body: dict[str, Any], max_output_tokens: int | None) -> bool:
    """llama.cpp's Responses API calls a cut-off reply `completed`, so only its count tells."""
    return _count(_object(body.get("usage")), "output_tokens") == max_output_tokens


def _responses_output(body: dict[str, Any]) -> Output:
    messages = [item for item in _objects(body.get("output")) if item.get("type") == "message"]
    final = [message for message in messages if message.get("phase") != "commentary"]
    parts = [part for message in final for part in _objects(message.get("content"))]
    status = body.get("status")
    filtered = _object(body.get("incomplete_details")).get("reason") == "content_filter"
    failed = status in ("failed", "cancelled", "queued", "in_progress")
    return Output(
        text=_joined(parts, "output_text", "text"),
        refusal=_joined(parts, "refusal", "refusal"),
        cut_off=status == "incomplete" and not filtered,
        filtered=filtered,
        failure=(_object(body.get("error")) or {"message": status}) if failed else None,
    )


def _chat_output(body: dict[str, Any]) -> Output:
    choice = next(iter(_objects(body["choices"])), {})
    message, finish = _object(choice.get("message")), choice.get("finish_reason")
    content, refusal = message.get("content"), message.get("refusal")
    failed = finish == "error"
    return Output(
        text=content if isinstance(content, str) else _joined(_objects(content), "text", "text"),
        refusal=refusal if isinstance(refusal, str) else None,
        cut_off=finish in ("length", "model_length"),
        filtered=finish == "content_filter",
        failure=(_object(choice.get("error")) or {"message": finish}) if failed else None,
    )


def _joined(parts: list[dict[str, Any]], kind: str, key: str) -> str | None:
    texts = [p[key] for p in parts if p.get("type") == kind and isinstance(p.get(key), str)]
    return "".join(texts) if texts else None


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _count(fields: dict[str, Any], *names: str) -> int:
    for name in names:
        value: Any = fields.get(name)
        if type(value) in (int, float) and 0 < value <= _MOST_TOKENS:
            return int(value)
    return 0
