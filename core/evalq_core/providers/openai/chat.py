"""The `ChatApi` over Responses and Chat Completions, which finds what a server accepts."""

import json
import re
from urllib.parse import urlsplit

from evalq_core.cases.case import Message
from evalq_core.errors import ContextTooLong, EvalqError
from evalq_core.jsontext import to_json, well_formed
from evalq_core.providers.api import Body, Completion, Request
from evalq_core.providers.call_context import Usage
from evalq_core.providers.catalog import AZURE, OLLAMA, OPENAI
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.faults import Fault
from evalq_core.providers.fields import as_object, as_objects, count, read_usage
from evalq_core.providers.merging import merged
from evalq_core.providers.openai import chat_completions, responses
from evalq_core.providers.openai.base import OpenAIApi
from evalq_core.providers.openai.faults import read_fault
from evalq_core.providers.openai.quirks import Quirk, Quirks, dialect_of, quirks_behind, relevant
from evalq_core.providers.prompt import Prompt
from evalq_core.providers.streams.fold import ApiFold
from evalq_core.providers.streams.openai_forms import ChatFold, ResponsesFold
from evalq_core.providers.tokens import fewest_tokens
from evalq_core.spec.model import ModelSpec

_OLLAMA_PORT, _OLLAMA_CONTEXT_TOKENS = 11434, 4096
# No context is this small, so a lower count is a made-up one.
_SMALLEST_CUT = 120


class OpenAIChat(OpenAIApi):
    def __init__(self, spec: ModelSpec, endpoint: Endpoint) -> None:
        super().__init__(spec, endpoint)
        self._dialect = dialect_of(endpoint.base_url, spec.model)
        self._sent: Quirks = frozenset()  # Those that shaped the last request.
        self._suspected: Quirks = frozenset()  # From rejections. Any reply confirms them.
        self._trying: Quirks = frozenset()  # From missed schemas. A valid verdict confirms them.
        self._ruled_out: Quirks = frozenset()
        self._this_once: Quirks = frozenset()  # For this question alone, and never kept.
        self._unexplained = False  # Whether chat was tried after a rejection by Responses.

    @property
    def context_tokens(self) -> int | None:
        is_ollama = urlsplit(self.endpoint.base_url).netloc.endswith(f":{_OLLAMA_PORT}")
        return _OLLAMA_CONTEXT_TOKENS if is_ollama or self.endpoint.provider is OLLAMA else None

    def encode(self, prompt: Prompt) -> Request:
        spec, system, schema = self.spec, prompt.system, None
        assumed = self._dialect.quirks | self._suspected | (self._trying - self._ruled_out)
        quirks = self._sent = relevant(assumed | self._this_once, spec, prompt)
        if Quirk.NO_SCHEMA in quirks or Quirk.IGNORES_SCHEMA in quirks:
            system = (
                f"{system}\n\nReply with one JSON object, valid under this JSON schema, and "
                f"nothing else.\n{to_json(prompt.schema)}"
            )
        system = well_formed(system) if system else None
        messages = list(map(_as_sent, prompt.messages))
        tools = [tool.model_dump(exclude_none=True) for tool in prompt.tools]
        if prompt.schema and Quirk.NO_SCHEMA not in quirks:
            name = re.sub(r"[^A-Za-z0-9_-]", "_", prompt.name)[:64]
            schema = {"name": name, "schema": prompt.schema, "strict": True}
        stores = self.endpoint.provider.takes_store
        body: Body = {
            "model": self.endpoint.model,
            "temperature": None if Quirk.NO_TEMPERATURE in quirks else prompt.temperature,
            "store": False if stores and Quirk.NO_STORE not in quirks else None,
            "service_tier": spec.service_tier,
            "stream": prompt.stream or None,
        }
        if self._path == responses.PATH:
            body |= responses.encode(spec, system, messages, schema)
            # Here a tool is strict unless it says otherwise, which makes every argument required.
            body["tools"] = [{"type": "function", "strict": False} | tool for tool in tools] or None
        else:
            # Elsewhere the older name goes first: Ollama ignores the newer one without a word.
            newer = self._prefers_the_newer_limit != (Quirk.OTHER_LIMIT_NAME in quirks)
            body |= chat_completions.encode(spec, system, messages, schema, newer)
            body["tools"] = [{"type": "function", "function": tool} for tool in tools] or None
            if prompt.stream and Quirk.NO_STREAM_OPTIONS not in quirks:
                body["stream_options"] = {"include_usage": True}
        return Request(self._path, merged(body, spec.request))

    def adapt(self, request: Request, fault: Fault) -> bool:
        if fault.is_no_route and Quirk.SCHEMA_NEEDS_CHAT in self._trying - self._ruled_out:
            self._ruled_out = self._trying  # This server has only the Responses API.
            return True
        ours = {
            name: value for name, value in request.body.items() if name not in self.spec.request
        }
        found = quirks_behind(fault, ours)
        if fault.is_no_route and request.path == responses.PATH and self.spec.api == "auto":
            found = frozenset({Quirk.CHAT_ONLY})
        if "json_validate_failed" in fault.words:
            # Groq's model missed the schema this once. The server does take schemas.
            self._this_once = frozenset({Quirk.NO_SCHEMA})
            return not self._this_once <= self._sent
        if found <= self._sent and self._may_be_chat_only(request, fault):
            found, self._unexplained = frozenset({Quirk.CHAT_ONLY}), True
        elif fault.is_no_route and self._unexplained and Quirk.CHAT_ONLY in self._suspected:
            self._suspected -= {Quirk.CHAT_ONLY}  # Back to Responses, for the real complaint.
            return True
        self._suspected |= found
        return not found <= self._sent

    def _may_be_chat_only(self, request: Request, fault: Fault) -> bool:
        """Some servers answer Responses with a 400 for a model or a setting that chat takes."""
        is_untried = not (self._dialect.has_replied or self._unexplained)
        is_open = self.spec.api == "auto" and request.path == responses.PATH
        return is_untried and is_open and fault.kind == "rejected"

    def fold(self) -> ApiFold:
        return ResponsesFold() if self._path == responses.PATH else ChatFold()

    def decode(self, prompt: Prompt, body: Body) -> Completion:
        self._dialect.learn(self._suspected)
        self._dialect.has_replied |= self._path == responses.PATH
        decode = chat_completions.decode if body.get("choices") else responses.decode
        reply, failure = decode(body)
        choices = [as_object(choice.get("message")) for choice in as_objects(body.get("choices"))]
        reply.messages = choices[:1] or as_objects(body.get("output"))
        reply.usage, tier = read_usage(body.get("usage")), body.get("service_tier")
        reply.service_tier = tier if isinstance(tier, str) else self.spec.service_tier
        reply.notes = (
            *self._notes(self._sent - self._trying - self._this_once),
            *(f"{self.spec.model} {note}" for note in reply.notes),
        )
        reply.error = self._error(failure) if failure else self._cut_prompt(prompt, reply.usage)
        # llama.cpp's Responses API calls a cut-off reply `completed`, so only its count tells.
        written = count(as_object(body.get("usage")), "output_tokens")
        reply.cut_off |= written == self.spec.max_output_tokens
        return reply

    def schema_missed(self, completion: Completion) -> None:
        """Assumes next that the server does not pass the schema on to the model."""
        may_switch = self.spec.api == "auto" and self._path == responses.PATH and not self._trying
        self._trying = frozenset({Quirk.SCHEMA_NEEDS_CHAT if may_switch else Quirk.IGNORES_SCHEMA})
        self._ruled_out = frozenset()
        if self._dialect.honours_schema or not completion.text or self._is_openai:
            self._trying = frozenset()

    def schema_met(self, completion: Completion) -> tuple[str, ...]:
        """Keeps what worked, unless other calls have shown that the bad reply was a mishap."""
        if not self._dialect.honours_schema:
            self._dialect.learn(self._trying & self._sent)
            self._dialect.honours_schema = (completion.text or "").lstrip().startswith("{")
        return self._notes(self._sent & self._dialect.quirks)

    @property
    def _is_openai(self) -> bool:
        return self.endpoint.provider is OPENAI and self.endpoint.is_official

    @property
    def _prefers_the_newer_limit(self) -> bool:
        return self.endpoint.provider is AZURE or self._is_openai

    @property
    def _path(self) -> str:
        chat = self.spec.api == "chat" or self._sent & {Quirk.CHAT_ONLY, Quirk.SCHEMA_NEEDS_CHAT}
        return chat_completions.PATH if chat else responses.PATH

    def _notes(self, quirks: Quirks) -> tuple[str, ...]:
        return tuple(sorted(f"{self.spec.model} {quirk.value}" for quirk in quirks))

    def _error(self, failure: Body) -> EvalqError:
        about_the_case = re.search("invalid|context|content|policy", str(failure.get("code")))
        status = 400 if about_the_case else 500
        fault = read_fault(status, json.dumps(failure), {}, self.endpoint.secrets)
        return fault.error(self.spec.model, self.endpoint)

    def _cut_prompt(self, prompt: Prompt, usage: Usage | None) -> ContextTooLong | None:
        """Ollama cuts a prompt to its window, and shows it only by a count that is too low."""
        read = usage.input_tokens if usage else 0
        if not _SMALLEST_CUT <= read < fewest_tokens(prompt.text):
            return None
        return ContextTooLong(
            f"The server cut the prompt of {self.spec.model} to {read} tokens. Raise its "
            "context length (OLLAMA_CONTEXT_LENGTH), or set `context_tokens` to match it."
        )


def _as_sent(message: Message) -> Message:
    sent = Message(role=message["role"], content=well_formed(message["content"]))
    if "tool_calls" in message:
        sent["tool_calls"] = message["tool_calls"]
    if "tool_call_id" in message:
        sent["tool_call_id"] = message["tool_call_id"]
    return sent
