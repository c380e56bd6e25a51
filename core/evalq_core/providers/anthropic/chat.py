"""The `ChatApi` over Anthropic's Messages API."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from evalq_core.errors import RunBlocked, TransientError
from evalq_core.jsontext import to_json, well_formed
from evalq_core.providers.anthropic.limits import read_limits
from evalq_core.providers.anthropic.messages import SYSTEM_ROLES, encode_messages, encode_tool
from evalq_core.providers.api import Body, Client, Completion, Request
from evalq_core.providers.call_context import AnnouncedLimits
from evalq_core.providers.endpoint import Endpoint
from evalq_core.providers.faults import Fault
from evalq_core.providers.fields import as_objects, joined, read_usage
from evalq_core.providers.merging import merged
from evalq_core.providers.openai.faults import read_fault
from evalq_core.providers.openai.quirks import Quirk, Quirks, dialect_of, relevant
from evalq_core.providers.prompt import Prompt
from evalq_core.providers.streams.fold import ApiFold
from evalq_core.providers.streams.other_forms import AnthropicFold
from evalq_core.providers.tokens import estimate_tokens
from evalq_core.spec.model import ModelSpec

if TYPE_CHECKING:
    from httpx2 import Response

NEEDS_THE_EXTRA = "Anthropic's SDK is not installed. Run: pip install 'evalq[anthropic]'"
PATH = "/messages"
_DEFAULT_OUTPUT_TOKENS = 8192  # The API needs a limit.
_SHORTEST_CACHED = 1024
_CUT_OFF = ("max_tokens", "model_context_window_exceeded", "pause_turn")
_FINISHED = ("end_turn", "stop_sequence", "tool_use", "refusal", "schema_enforcement_failed")
_REFUSALS = {
    Quirk.NO_TEMPERATURE: re.compile(r"\btemperature\b"),
    Quirk.NO_SCHEMA: re.compile(r"output[_ ]format|output_config(?!\.effort)|structured|schema"),
}


class AnthropicChat:
    context_tokens = None

    def __init__(self, spec: ModelSpec, endpoint: Endpoint) -> None:
        self.spec, self.endpoint = spec, endpoint
        self._dialect = dialect_of(endpoint.base_url + PATH, endpoint.model)
        self._suspected: Quirks = frozenset()  # From rejections. Any reply confirms them.
        self._possible: Quirks = frozenset()  # Those that would change the last request.
        self._sent: Quirks = frozenset()  # Those that did.

    def client(self, timeout: float) -> Client:
        from evalq_core.providers.sdk import client_for

        try:
            from evalq_core.providers.anthropic.client import AnthropicClient
        except ImportError:
            raise RunBlocked(NEEDS_THE_EXTRA) from None
        return client_for(AnthropicClient, self.endpoint, timeout)

    def fault(self, response: "Response", body: Body | None) -> Fault | None:
        if response.is_success and (body is None or body.get("type") != "error"):
            return None
        status = 502 if response.is_success else response.status_code
        return read_fault(status, response.text, response.headers, self.endpoint.secrets)

    def limits(self, headers: Mapping[str, str]) -> AnnouncedLimits:
        return read_limits(headers)

    def encode(self, prompt: Prompt) -> Request:
        spec = self.spec
        self._possible = relevant(frozenset(_REFUSALS), spec, prompt)
        quirks = self._sent = self._possible & (self._dialect.quirks | self._suspected)
        system = [prompt.system or ""]
        system += [m["content"] for m in prompt.messages if m["role"] in SYSTEM_ROLES]
        output: Body = {"effort": spec.reasoning_effort} if spec.reasoning_effort else {}
        if Quirk.NO_SCHEMA in quirks:
            system.append(
                "Reply with one JSON object, valid under this JSON schema, and nothing else.\n"
                + to_json(prompt.schema)
            )
        elif prompt.schema:
            from evalq_core.providers.anthropic.client import supported

            output["format"] = {"type": "json_schema", "schema": supported(prompt.schema)}
        body = {
            "model": self.endpoint.model,
            "max_tokens": spec.max_output_tokens or _DEFAULT_OUTPUT_TOKENS,
            "system": self._system(well_formed("\n\n".join(filter(None, system)))),
            "messages": encode_messages(prompt.messages),
            "tools": list(map(encode_tool, prompt.tools)) or None,
            "temperature": None if Quirk.NO_TEMPERATURE in quirks else prompt.temperature,
            "output_config": output or None,
            "service_tier": spec.service_tier,
            "stream": prompt.stream or None,
        }
        return Request(PATH, merged(body, spec.request))

    def adapt(self, request: Request, fault: Fault) -> bool:
        if fault.kind != "rejected":
            return False
        found = {quirk for quirk in self._possible if _REFUSALS[quirk].search(fault.words)}
        self._suspected |= found
        return not found <= self._sent

    def fold(self) -> ApiFold:
        return AnthropicFold()

    def decode(self, prompt: Prompt, body: Body) -> Completion:
        self._dialect.learn(self._suspected)
        text, reason = (
            joined(as_objects(body.get("content")), "text", "text"),
            body.get("stop_reason"),
        )
        completion = Completion(
            text=text,
            messages=[{"role": "assistant", "content": as_objects(body.get("content"))}],
            cut_off=reason in _CUT_OFF,
            filtered=reason == "refusal",  # A classifier stopped it. The model's own is text.
            usage=read_usage(body.get("usage")),
            notes=self._notes(),
        )
        if reason is None and text is not None:
            completion.error = TransientError(f"{self.spec.model} broke its reply off.")
        elif reason not in (None, *_CUT_OFF, *_FINISHED):
            completion.notes += (
                f"{self.spec.model} ended replies with the unknown stop reason "
                f"{str(reason)[:60]!r}. They were taken as whole.",
            )
        return completion

    def schema_missed(self, completion: Completion) -> None:
        """Nothing to change: the API enforces a schema that it accepts, except for its bounds."""

    def schema_met(self, completion: Completion) -> tuple[str, ...]:
        return self._notes()

    def _system(self, text: str) -> str | list[Body] | None:
        """Every case shares the system prompt, so a long one is marked for the prompt cache."""
        if "cache_control" in self.spec.request or estimate_tokens(text) < _SHORTEST_CACHED:
            return text or None
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    def _notes(self) -> tuple[str, ...]:
        return tuple(sorted(f"{self.spec.model} {quirk.value}" for quirk in self._sent))
