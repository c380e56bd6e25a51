"""Streams as each API's documentation gives them. Each says "Marseille" in two pieces."""

import json

from tests.support.provider import Raw

ARGUMENTS = ('{"sku"', ": 7}")


def sse(*events, end="\n\n"):
    lines = [event if isinstance(event, str) else json.dumps(event) for event in events]
    return "".join(f"data: {line}{end}" for line in lines)


def streamed(body, kind="text/event-stream", **settings):
    """A reply with no length, which ends when the connection does."""
    headers = {"content-type": kind, "content-length": "", "connection": "close"}
    return Raw(body, headers=headers | settings.pop("headers", {}), **settings)


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"object": "chat.completion.chunk", "model": "gpt-4o", "choices": [choice]}


def chat(calls=False):
    first = {"index": 0, "id": "c1", "function": {"name": "stock", "arguments": ARGUMENTS[0]}}
    second = {"index": 0, "function": {"arguments": ARGUMENTS[1]}}
    return [
        chunk(role="assistant", content=""),
        chunk(content="Mar"),
        chunk(content="seille"),
        *([chunk(tool_calls=[first]), chunk(tool_calls=[second])] if calls else []),
        chunk("stop"),
        chunk() | {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}},
        "[DONE]",
    ]


def responses(calls=False):
    part = {"type": "output_text", "text": "Marseille"}
    call = {"type": "function_call", "call_id": "c1", "name": "stock", "arguments": '{"sku": 7}'}
    whole = {
        "status": "completed",
        "model": "gpt-4o",
        "output": [{"type": "message", "role": "assistant", "content": [part]}, *[call] * calls],
        "usage": {"input_tokens": 1000, "output_tokens": 100},
    }
    return [
        {"type": "response.created", "response": {"status": "in_progress", "error": None}},
        {"type": "response.output_text.delta", "output_index": 0, "delta": "Mar"},
        {"type": "response.output_text.delta", "output_index": 0, "delta": "seille"},
        {"type": "response.completed", "response": whole},
    ]


def anthropic(calls=False):
    def block(index, start, kind, name, pieces):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for piece in pieces:
            delta = {"type": kind, name: piece}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    usage = {"input_tokens": 1000, "output_tokens": 1}
    call = {"type": "tool_use", "id": "c1", "name": "stock", "input": {}}
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 100}}
    return [
        {"type": "message_start", "message": {"model": "claude-sonnet-4-5", "usage": usage}},
        {"type": "ping"},
        *block(0, {"type": "thinking", "thinking": ""}, "thinking_delta", "thinking", ["Lyon?"]),
        *block(1, {"type": "text", "text": ""}, "text_delta", "text", ["Mar", "seille"]),
        *(block(2, call, "input_json_delta", "partial_json", ARGUMENTS) if calls else ()),
        {"type": "message_delta", **ending},
        {"type": "message_stop"},
    ]


def gemini(calls=False):
    def event(*parts, **ending):
        return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **ending}]}

    call = {"functionCall": {"name": "stock", "args": {"sku": 7}}}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 60, "thoughtsTokenCount": 40}
    return [
        event({"text": "Lyon?", "thought": True}),
        event({"text": "Mar"}),
        event({"text": "seille"}, *[call] * calls, finishReason="STOP")
        | {"usageMetadata": usage, "modelVersion": "gemini-2.5-flash"},
    ]


def vercel(calls=False):
    call = {"toolCallId": "c1", "toolName": "stock", "input": {"sku": 7}}
    tool_step = [
        {"type": "start-step"},
        {"type": "tool-input-available", **call},
        {"type": "tool-output-available", "toolCallId": "c1", "output": 3},
    ]
    return [
        {"type": "start"},
        *(tool_step if calls else ()),
        {"type": "start-step"},
        {"type": "text-delta", "id": "t0", "delta": "Lyon"},
        {"type": "reset-step"},
        {"type": "reasoning-delta", "id": "r", "delta": "Lyon?"},
        {"type": "text-delta", "id": "t1", "delta": "Mar"},
        {"type": "text-delta", "id": "t1", "delta": "seille"},
        {"type": "finish"},
        "[DONE]",
    ]
