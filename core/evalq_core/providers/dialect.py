"""How one server's model differs from OpenAI's API, as this process has found it to."""

import re
import threading
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from evalq_core.providers.faults import Fault


class Quirk(Enum):
    """Each value is the note that a run keeps, after the model's name."""

    CHAT_ONLY = "is called through Chat Completions, as its server has no Responses API."
    SCHEMA_NEEDS_CHAT = "judges through Chat Completions, as its Responses API ignored the schema."
    NO_TEMPERATURE = "refuses a temperature, so it ran at the provider's default."
    NO_SCHEMA = "refuses a JSON schema, so the schema is in the prompt and replies are validated."
    IGNORES_SCHEMA = "ignored the JSON schema, so the schema is in the prompt too."
    NO_STORE = "refuses `store: false`, so the provider's own retention applies."
    OTHER_LIMIT_NAME = "takes the other of `max_tokens` and `max_completion_tokens`."


Quirks = frozenset[Quirk]

_SCHEMA_WORDS = r"json_schema|response_format|text\.format|structured output|output_format|\bschema"
_UNSUPPORTED = re.compile(r"support|unknown|unrecognized|extra|not permitted|not allowed")
_REFUSED_FIELDS = (
    ("temperature", r"\btemperature\b", Quirk.NO_TEMPERATURE),
    ("store", r"\bstore\b", Quirk.NO_STORE),
    ("max_tokens", r"\bmax_tokens\b", Quirk.OTHER_LIMIT_NAME),
    ("max_completion_tokens", r"\bmax_completion_tokens\b", Quirk.OTHER_LIMIT_NAME),
    ("text", _SCHEMA_WORDS, Quirk.NO_SCHEMA),
    ("response_format", _SCHEMA_WORDS, Quirk.NO_SCHEMA),
)


@dataclass
class Dialect:
    """`honours_schema` turns true with the first reply that is a valid verdict and nothing else."""

    quirks: Quirks = frozenset()
    honours_schema: bool = False
    scout: threading.Lock = field(default_factory=threading.Lock)
    scouted: threading.Event = field(default_factory=threading.Event)
    _learning: threading.Lock = field(default_factory=threading.Lock)

    def learn(self, quirks: Quirks) -> None:
        """For quirks that a good reply has confirmed: one odd error must not change every call."""
        if not quirks <= self.quirks:
            with self._learning:
                self.quirks |= quirks


_dialects: dict[tuple[str, str], Dialect] = {}


def dialect_of(base_url: str, model: str) -> Dialect:
    return _dialects.get((base_url, model)) or _dialects.setdefault((base_url, model), Dialect())


def quirks_behind(fault: Fault, body: dict[str, Any]) -> Quirks:
    """What would explain a bad request, going by the fields that it complains of."""
    if not fault.is_bad_request or fault.is_too_long:
        return frozenset()
    words = f"{fault.param} {fault.words}"
    found = {
        quirk for key, said, quirk in _REFUSED_FIELDS if key in body and re.search(said, words)
    }
    if not _UNSUPPORTED.search(words):
        found.discard(Quirk.OTHER_LIMIT_NAME)  # It is the limit's value that is wrong.
    return frozenset(found)
