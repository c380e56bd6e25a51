"""The streams of OpenAI's two APIs."""

from collections import defaultdict
from typing import Any

from evalq_core.providers.fields import as_object, as_objects, joined
from evalq_core.providers.streams.fold import ApiFold, Fields, text_in

_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")
_TOKENS = ("output_text", "refusal", "function_call_arguments", "custom_tool_call_input")


class ChatFold(ApiFold):
    """Chat Completions."""

    def __init__(self) -> None:
        super().__init__()
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: list[Fields] = []
        self._open: dict[str, Fields] = {}  # The latest call at each index.
        self._tier: Any = None
        self._error: Any = None

    @staticmethod
    def knows(fields: Fields) -> bool:
        return "delta" in _choice(fields) or fields.get("object") == "chat.completion.chunk"

    def is_followed_by(self, fields: Fields) -> bool:
        delta = as_object(_choice(fields).get("delta"))
        return bool(delta.get("content") or delta.get("tool_calls"))

    def _add(self, fields: Fields) -> object:
        choice = _choice(fields)
        delta = as_object(choice.get("delta"))
        self.model = fields.get("model") or self.model
        self._tier = fields.get("service_tier") or self._tier
        self._error = choice.get("error") or self._error
        usage = fields.get("usage") or as_object(fields.get("x_groq")).get("usage")
        self.usage = as_object(usage) or self.usage
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        self.is_whole |= bool(self.finish_reason)
        if isinstance(parts := delta.get("content"), list):  # Mistral's reasoning models
            delta = delta | {"content": joined(as_objects(parts), "text", "text")}
        for name in _TEXTS:
            if isinstance(delta.get(name), str):
                self._texts[name].append(delta[name])
        for piece in as_objects(delta.get("tool_calls")):
            self._add_call(piece)
        return delta.get("content") or delta.get("refusal") or delta.get("tool_calls")

    def _add_call(self, piece: Fields) -> None:
        index, function = str(piece.get("index")), as_object(piece.get("function"))
        call, id = self._open.get(index), piece.get("id")
        if call is None or (id and call["id"] not in (id, None)):  # Gemini gives all one index.
            call = self._open[index] = {"id": None, "name": None, "arguments": []}
            self._calls.append(call)
        call["id"], call["name"] = call["id"] or id, call["name"] or function.get("name")
        call["arguments"].append(text_in(function.get("arguments")))

    def _done(self) -> None:
        self.is_whole = True

    @property
    def text(self) -> str:
        return "".join(self._texts.get("content", ())) or "".join(self._texts.get("refusal", ()))

    @property
    def messages(self) -> list[Fields]:
        message: Fields = {"role": "assistant", "content": None}
        message |= {name: "".join(pieces) for name, pieces in self._texts.items()}
        for call in self._calls:
            function = {"name": call["name"], "arguments": "".join(call["arguments"])}
            whole = {"id": call["id"], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(whole)
        return [message]

    @property
    def body(self) -> Fields:
        choice = {"message": self.messages[0], "finish_reason": self.finish_reason}
        return {
            "choices": [choice | {"error": self._error}],
            "model": self.model,
            "service_tier": self._tier,
            "usage": self.usage,
        }


def _choice(fields: Fields) -> Fields:
    return next((each for each in as_objects(fields.get("choices")) if not each.get("index")), {})


class ResponsesFold(ApiFold):
    """Responses, whose last event holds the whole reply."""

    def __init__(self) -> None:
        super().__init__()
        self._response: Fields = {}
        self._items: list[Fields] = []
        self._pieces: list[str] = []

    @staticmethod
    def knows(fields: Fields) -> bool:
        kind = text_in(fields.get("type"))
        return kind.startswith("response.") and ("response" in fields or "output_" in kind)

    def is_followed_by(self, fields: Fields) -> bool:
        return text_in(fields.get("type")).startswith("response.")

    def _add(self, fields: Fields) -> object:
        kind = text_in(fields.get("type")).removeprefix("response.")
        if kind in ("completed", "incomplete", "failed"):
            response = self._response = {"status": kind, **as_object(fields.get("response"))}
            self.model, self.usage = response.get("model"), as_object(response.get("usage"))
            why = as_object(response.get("incomplete_details")).get("reason") or "length"
            self.finish_reason = why if kind == "incomplete" else kind
            self.is_whole = True
        elif kind == "output_item.done":
            self._items.append(as_object(fields.get("item")))
        elif kind == "output_text.delta":
            self._pieces.append(text_in(fields.get("delta")))
        return kind.removesuffix(".delta") in _TOKENS and fields.get("delta")

    @property
    def text(self) -> str:
        final = [item for item in self.messages if item.get("phase") != "commentary"]
        parts = [part for item in final for part in as_objects(item.get("content"))]
        return joined(parts, "output_text", "text") or joined(parts, "refusal", "refusal") or ""

    @property
    def messages(self) -> list[Fields]:
        """Gateways may leave the output out of the last event."""
        items = as_objects(self._response.get("output")) or self._items
        if self._pieces and not any(item.get("type") == "message" for item in items):
            content = [{"type": "output_text", "text": "".join(self._pieces)}]
            return [*items, {"type": "message", "role": "assistant", "content": content}]
        return items

    @property
    def body(self) -> Fields:
        return self._response | {"output": self.messages}
