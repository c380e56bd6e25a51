"""Anthropic's Messages API as a script for the fake provider, with replies of the SDK's types."""

import json

from anthropic.types import Message

from tests.support.provider import Raw, fill

KEY = "sk-ant-test-0123456789"
USAGE = {"input_tokens": 100, "output_tokens": 20}


def message(text="Paris", stop_reason="end_turn", usage=USAGE, content=None):
    body = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-5-20250929",
        "content": content or [{"type": "text", "text": text}],
        "stop_reason": stop_reason,
        "usage": usage,
    }
    Message.model_validate(body)
    return body


def refusal(status, kind, said, headers=None):
    body = {"type": "error", "error": {"type": kind, "message": said}}
    return Raw(status=status, body=body, headers=headers or {})


def messages_api(request):
    """Refuses what the documentation says is refused, and otherwise answers."""
    if request.headers.get("x-api-key") != KEY:
        return refusal(401, "authentication_error", "x-api-key header is required")
    if request.path == "/v1/models":
        return Raw(status=200, body={"data": [{"id": "claude-sonnet-4-5", "type": "model"}]})
    if request.path != "/v1/messages" or "anthropic-version" not in request.headers:
        return refusal(404, "not_found_error", "Not found")
    body = request.body
    if "max_tokens" not in body or {m["role"] for m in body["messages"]} - {"user", "assistant"}:
        return refusal(400, "invalid_request_error", "max_tokens or roles")
    schema = body.get("output_config", {}).get("format", {}).get("schema")
    if any(f'"{bound}":' in json.dumps(schema) for bound in ("minimum", "maximum", "maxItems")):
        return refusal(400, "invalid_request_error", "bounds are not supported")
    return Raw(status=200, body=message(json.dumps(fill(schema)) if schema else "Paris"))
