"""What a language model is asked, whichever API carries it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evalq_core.cases.case import Message
from evalq_core.providers.call_context import Usage
from evalq_core.providers.tokens import estimate_tokens
from evalq_core.spec.tools import Tool


@dataclass(frozen=True, slots=True)
class Prompt:
    """One request. `name` names its strict `schema`, and `reply_tokens` is a guess."""

    system: str | None
    messages: list[Message]
    temperature: float | None = None
    schema: dict[str, Any] = field(default_factory=dict)
    name: str = "reply"
    reply_tokens: int = 0
    stream: bool = False
    tools: Sequence[Tool] = ()

    @property
    def text(self) -> str:
        return "\n".join([self.system or "", *(message["content"] for message in self.messages)])

    @property
    def tokens(self) -> int:
        calls = [json.dumps(m["tool_calls"]) for m in self.messages if "tool_calls" in m]
        tools = [tool.model_dump_json() for tool in self.tools]
        return estimate_tokens("".join([self.text, *calls, *tools]))

    @property
    def usage(self) -> Usage:
        """An estimate that counts the schema too. It decides where a judge's text is split."""
        sent = [self.system or "", *(message["content"] for message in self.messages)]
        schema = json.dumps(self.schema, separators=(",", ":"))
        return Usage(estimate_tokens("".join(sent) + schema), self.reply_tokens)
