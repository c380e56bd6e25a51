"""The streams of Anthropic, Gemini and the Vercel AI SDK."""

from collections import defaultdict

from evalq_core.cases.transcript import parse_arguments
from evalq_core.providers.fields import as_object, as_objects, count, joined
from evalq_core.providers.streams.fold import ApiFold, Fields, Fold, text_in


class AnthropicFold(ApiFold):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[str, Fields] = {}
        self._pieces: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    @staticmethod
    def knows(fields: Fields) -> bool:
        kind = fields.get("type")
        is_start = kind == "message_start" and "usage" in as_object(fields.get("message"))
        return is_start or kind in ("content_block_start", "content_block_delta")

    def is_followed_by(self, fields: Fields) -> bool:
        return fields.get("type") == "message_start"

    def _add(self, fields: Fields) -> object:
        kind, index = fields.get("type"), str(fields.get("index"))
        delta, message = as_object(fields.get("delta")), as_object(fields.get("message"))
        usage = as_object(fields.get("usage") or message.get("usage"))
        self.usage |= {name: tokens for name, tokens in usage.items() if tokens is not None}
        self.model = message.get("model") or self.model
        self.finish_reason = delta.get("stop_reason") or self.finish_reason
        self.is_whole |= kind == "message_stop"
        if kind == "content_block_start":
            block = self._blocks[index] = as_object(fields.get("content_block"))
            return block.get("text") or block.get("type") == "tool_use"
        if kind == "content_block_delta":
            self._blocks.setdefault(index, {"type": "text"})
            for name in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
                self._pieces[index, name].append(text_in(delta[name]))
        return delta.get("text")

    @property
    def _content(self) -> list[Fields]:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, name), pieces in self._pieces.items():
            block, text = blocks[index], "".join(pieces)
            if name != "partial_json":
                block[name] = text_in(block.get(name)) + text
            else:  # Invalid arguments stay as they were written.
                arguments = parse_arguments(text)
                block["input"] = text if arguments is None else arguments
        return list(blocks.values())

    @property
    def text(self) -> str:
        return joined(self._content, "text", "text") or ""

    @property
    def messages(self) -> list[Fields]:
        return [{"role": "assistant", "content": self._content}]

    @property
    def body(self) -> Fields:
        ending = {"stop_reason": self.finish_reason, "usage": self.usage}
        return {"model": self.model, "content": self._content, **ending}


class GeminiFold(Fold):
    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[str] = []
        self._others: list[Fields] = []
        self._id: object = None

    @staticmethod
    def knows(fields: Fields) -> bool:
        candidate = _candidate(fields)
        has_parts = "parts" in as_object(candidate.get("content"))
        return has_parts or "finishReason" in candidate or "promptFeedback" in fields

    def is_followed_by(self, fields: Fields) -> bool:
        """Some models put a `finishReason` in every event, so that alone ends no reply."""
        is_new = fields.get("responseId", self._id) != self._id
        may_have_ended = is_new or any("functionCall" in part for part in self._others)
        parts = _parts(fields) if may_have_ended else ()
        return any(part.get("text") or part.get("functionCall") for part in parts)

    def _add(self, fields: Fields) -> object:
        self.model = fields.get("modelVersion") or self.model
        self._id = fields.get("responseId", self._id)
        if used := as_object(fields.get("usageMetadata")):
            thoughts = count(used, "thoughtsTokenCount")
            self.usage = {
                "input_tokens": count(used, "promptTokenCount"),
                "output_tokens": count(used, "candidatesTokenCount") + thoughts,
                "input_tokens_details": {"cached_tokens": count(used, "cachedContentTokenCount")},
                "output_tokens_details": {"reasoning_tokens": thoughts},
            }
        blocked = as_object(fields.get("promptFeedback")).get("blockReason") and "content_filter"
        self.finish_reason = _candidate(fields).get("finishReason") or blocked or self.finish_reason
        self.is_whole = bool(self.finish_reason)
        parts = [part for part in _parts(fields) if not part.get("thought")]
        self._pieces += [text_in(part.get("text")) for part in parts]
        self._others += [part for part in parts if "text" not in part]
        return any(part.get("text") or part.get("functionCall") for part in parts)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def messages(self) -> list[Fields]:
        return [{"role": "model", "parts": [{"text": self.text}, *self._others]}]


def _candidate(fields: Fields) -> Fields:
    return next(
        (each for each in as_objects(fields.get("candidates")) if not each.get("index")), {}
    )


def _parts(fields: Fields) -> list[Fields]:
    return as_objects(as_object(_candidate(fields).get("content")).get("parts"))


class VercelFold(Fold):
    """The UI message stream. A step is one call of the model, with the results of its tools."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[list[Fields]] = [[]]

    @staticmethod
    def knows(fields: Fields) -> bool:
        kind = text_in(fields.get("type"))
        is_text = kind == "text-delta" and "delta" in fields
        return is_text or kind in ("text-start", "start-step") or kind.startswith("tool-input-")

    def is_followed_by(self, fields: Fields) -> bool:
        return False

    def _add(self, fields: Fields) -> object:
        kind = text_in(fields.get("type"))
        if kind == "start-step":
            self._steps.append([])
        elif kind == "reset-step":
            self._steps[-1] = []
        elif kind == "finish":
            self.finish_reason = text_in(fields.get("finishReason")).replace("-", "_")
            self.is_whole = True
        else:
            self._steps[-1].append(fields)
        return kind.startswith("tool-input-") or (kind == "text-delta" and fields.get("delta"))

    def _done(self) -> None:
        self.is_whole = True

    @property
    def text(self) -> str:
        return next(filter(None, map(_step_text, reversed(self._steps))), "")

    @property
    def messages(self) -> list[Fields]:
        messages: list[Fields] = []
        for step in self._steps:
            calls, results = [], []
            for event in step:
                kind, id = event.get("type"), event.get("toolCallId")
                if kind in ("tool-input-available", "tool-input-error"):
                    calls.append(
                        {"id": id, "name": event.get("toolName"), "input": event.get("input")}
                    )
                elif kind == "tool-output-error" or (
                    kind == "tool-output-available" and not event.get("preliminary")
                ):
                    content = event.get("output", event.get("errorText"))
                    failed = kind == "tool-output-error"
                    results.append(
                        {"role": "tool", "id": id, "content": content, "is_error": failed}
                    )
            if (text := _step_text(step)) or calls:
                messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            messages += results
        return messages


def _step_text(step: list[Fields]) -> str:
    return "".join(text_in(each.get("delta")) for each in step if each.get("type") == "text-delta")
