"""What a language model is asked, in the shape of either API."""

from dataclasses import dataclass
from typing import Any

from evalq_core.cases.case import Message
from evalq_core.jsontext import to_json, well_formed
from evalq_core.providers.dialect import Quirk, Quirks
from evalq_core.providers.endpoint import OPENAI_URL, base_url_of
from evalq_core.providers.tokens import estimate_tokens
from evalq_core.spec.model import ModelSpec

RESPONSES = "/responses"
CHAT = "/chat/completions"


@dataclass(frozen=True, slots=True)
class Prompt:
    system: str | None
    messages: list[Message]
    temperature: float | None = None
    schema: dict[str, Any] | None = None
    schema_name: str = "reply"

    @property
    def text(self) -> str:
        return "\n".join([self.system or "", *(message["content"] for message in self.messages)])

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.text)


def relevant(quirks: Quirks, spec: ModelSpec, prompt: Prompt) -> Quirks:
    """Those of a model's quirks that change this request."""
    idle: set[Quirk] = set()
    if prompt.temperature is None:
        idle.add(Quirk.NO_TEMPERATURE)
    if prompt.schema is None:
        idle |= {Quirk.NO_SCHEMA, Quirk.IGNORES_SCHEMA, Quirk.SCHEMA_NEEDS_CHAT}
    if spec.api != "auto":
        idle |= {Quirk.CHAT_ONLY, Quirk.SCHEMA_NEEDS_CHAT}
    if spec.max_output_tokens is None:
        idle.add(Quirk.OTHER_LIMIT_NAME)
    return quirks - idle


def path_for(spec: ModelSpec, quirks: Quirks) -> str:
    chat = spec.api == "chat" or Quirk.CHAT_ONLY in quirks or Quirk.SCHEMA_NEEDS_CHAT in quirks
    return CHAT if chat else RESPONSES


def body_for(spec: ModelSpec, prompt: Prompt, quirks: Quirks) -> dict[str, Any]:
    system = prompt.system
    if Quirk.NO_SCHEMA in quirks or Quirk.IGNORES_SCHEMA in quirks:
        system = (
            f"{system}\n\nReply with one JSON object, valid under this JSON schema, and nothing "
            f"else.\n{to_json(prompt.schema)}"
        )
    system = well_formed(system) if system else None
    messages = [{"role": m["role"], "content": well_formed(m["content"])} for m in prompt.messages]
    schema: Any = None
    if prompt.schema is not None and Quirk.NO_SCHEMA not in quirks:
        schema = {"name": prompt.schema_name, "schema": prompt.schema, "strict": True}

    body: dict[str, Any] = {
        "model": spec.model,
        "temperature": None if Quirk.NO_TEMPERATURE in quirks else prompt.temperature,
        "store": None if Quirk.NO_STORE in quirks else False,
        "service_tier": spec.service_tier,
    }
    if path_for(spec, quirks) == RESPONSES:
        body |= {
            "instructions": system,
            "input": [{"type": "message", **message} for message in messages],
            "text": schema and {"format": {"type": "json_schema", **schema}},
            "reasoning": spec.reasoning_effort and {"effort": spec.reasoning_effort},
            "max_output_tokens": spec.max_output_tokens,
        }
    else:
        body |= {
            "messages": [{"role": "system", "content": system}, *messages] if system else messages,
            "response_format": schema and {"type": "json_schema", "json_schema": schema},
            "reasoning_effort": spec.reasoning_effort,
            _limit_name(spec, quirks): spec.max_output_tokens,
        }
    return {key: value for key, value in body.items() if value is not None}


def _limit_name(spec: ModelSpec, quirks: Quirks) -> str:
    # Elsewhere the older name goes first: Ollama ignores the newer one without a word.
    newer = (base_url_of(spec) == OPENAI_URL) != (Quirk.OTHER_LIMIT_NAME in quirks)
    return "max_completion_tokens" if newer else "max_tokens"
