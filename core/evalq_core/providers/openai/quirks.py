"""How one server's model differs from OpenAI's API, as this process has found it to."""

import re
import threading
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from evalq_core.providers.faults import Fault
from evalq_core.providers.openai.faults import BAD_REQUEST
from evalq_core.providers.prompt import Prompt
from evalq_core.spec.model import ModelSpec


class Quirk(Enum):
    """A departure from OpenAI's API. Its value is the run's note on it, after the model's name."""

    CHAT_ONLY = "is called through Chat Completions, as its server has no Responses API."
    SCHEMA_NEEDS_CHAT = "judges through Chat Completions, as its Responses API ignored the schema."
    NO_TEMPERATURE = "refuses a temperature, so it ran at the provider's default."
    NO_SCHEMA = "refuses a JSON schema, so the schema is in the prompt and replies are validated."
    IGNORES_SCHEMA = "ignored the JSON schema, so the schema is in the prompt too."
    NO_STORE = "refuses `store: false`, so the provider's own retention applies."
    NO_STREAM_OPTIONS = "refuses `stream_options`, so its streams were not asked for their usage."
    OTHER_LIMIT_NAME = "takes the other of `max_tokens` and `max_completion_tokens`."


Quirks = frozenset[Quirk]

_SCHEMA_WORDS = r"json_schema|response_format|text\.format|structured output|output_format|\bschema"
_UNSUPPORTED = re.compile(r"support|unknown|unrecognized|extra|not permitted|not allowed")
_REFUSED_FIELDS = (
    ("temperature", r"\btemperature\b", Quirk.NO_TEMPERATURE),
    ("store", r"\bstore\b", Quirk.NO_STORE),
    ("stream_options", r"stream_options", Quirk.NO_STREAM_OPTIONS),
    ("max_tokens", r"\bmax_tokens\b", Quirk.OTHER_LIMIT_NAME),
    ("max_completion_tokens", r"\bmax_completion_tokens\b", Quirk.OTHER_LIMIT_NAME),
    ("text", _SCHEMA_WORDS, Quirk.NO_SCHEMA),
    ("response_format", _SCHEMA_WORDS, Quirk.NO_SCHEMA),
)


@dataclass
class Dialect:
    """A model's confirmed quirks. `honours_schema` is set by a reply that is only a verdict."""

    quirks: Quirks = frozenset()
    honours_schema: bool = False
    has_replied: bool = False  # Through the Responses API.
    _learning: threading.Lock = field(default_factory=threading.Lock)

    def learn(self, quirks: Quirks) -> None:
        """Keeps quirks that a good reply confirmed: one odd error must not change every call."""
        if not quirks <= self.quirks:
            with self._learning:
                self.quirks |= quirks


_dialects: dict[tuple[str, str], Dialect] = {}


def dialect_of(base_url: str, model: str) -> Dialect:
    return _dialects.get((base_url, model)) or _dialects.setdefault((base_url, model), Dialect())


def quirks_behind(fault: Fault, body: dict[str, Any]) -> Quirks:
    """What would explain a bad request, going by the fields that it complains of."""
    if fault.status not in BAD_REQUEST or fault.kind == "too_long":
        return frozenset()
    words = f"{fault.param} {fault.words}"
    found = {
        quirk for key, said, quirk in _REFUSED_FIELDS if key in body and re.search(said, words)
    }
    if not _UNSUPPORTED.search(words):
        found.discard(Quirk.OTHER_LIMIT_NAME)  # It is the limit's value that is wrong.
    return frozenset(found)


def relevant(quirks: Quirks, spec: ModelSpec, prompt: Prompt) -> Quirks:
    """Those of a model's quirks that change this request."""
    idle: set[Quirk] = set()
    if prompt.temperature is None:
        idle.add(Quirk.NO_TEMPERATURE)
    if not prompt.stream:
        idle.add(Quirk.NO_STREAM_OPTIONS)
    if not prompt.schema:
        idle |= {Quirk.NO_SCHEMA, Quirk.IGNORES_SCHEMA, Quirk.SCHEMA_NEEDS_CHAT}
    if spec.api != "auto":
        idle |= {Quirk.CHAT_ONLY, Quirk.SCHEMA_NEEDS_CHAT}
    if spec.max_output_tokens is None:
        idle.add(Quirk.OTHER_LIMIT_NAME)
    return quirks - idle
