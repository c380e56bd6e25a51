"""What the metrics that ask a language model have in common."""

import json
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import Field

from evalq_core.metrics.options import BuiltIn, Options
from evalq_core.providers.meter import Meter, Usage
from evalq_core.spec.benchmark import RunSettings
from evalq_core.spec.model import ModelSpec

if TYPE_CHECKING:
    from evalq_core.providers.judge import Judge

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}


def record(**properties: Schema) -> Schema:
    """A strict object. A model writes its properties in order, so put a reason before its score."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def one_of(*labels: str) -> Schema:
    return {"type": "string", "enum": list(labels)}


class JudgeOptions(Options):
    judge: ModelSpec | None = None
    votes: int = Field(default=1, ge=1, le=15, strict=True)


JudgeOptionsT = TypeVar("JudgeOptionsT", bound=JudgeOptions)


@dataclass(frozen=True, slots=True)
class Prompt:
    """`reply_tokens` is a guess at the reply's length."""

    name: str
    instructions: str
    blocks: list[str]
    schema: Schema
    reply_tokens: int

    @property
    def content(self) -> str:
        return "\n\n".join(self.blocks)

    @property
    def usage(self) -> Usage:
        from evalq_core.providers.tokens import estimate_tokens

        sent = self.instructions + self.content + json.dumps(self.schema, separators=(",", ":"))
        return Usage(input_tokens=estimate_tokens(sent), output_tokens=self.reply_tokens)


class Judged(BuiltIn[JudgeOptionsT]):
    lane = "judge"

    def __init__(self, options: JudgeOptionsT, settings: RunSettings) -> None:
        super().__init__(options, settings)
        self.model = options.judge or settings.judge
        self.votes = range(options.votes)
        if options.votes > 1 and self.model.temperature is None:
            # At a judge's usual temperature of 0, votes would agree whatever its doubts.
            self.model = self.model.model_copy(update={"temperature": 1.0})
        self._lock = threading.Lock()
        self._judge: Judge | None = None

    @property
    def models(self) -> list[ModelSpec]:
        return [self.model]

    @property
    def judge(self) -> "Judge":
        from evalq_core.providers.judge import Judge

        with self._lock:
            if self._judge is None:
                self._judge = Judge(self.model)
            return self._judge

    def ask(self, prompt: Prompt, meter: Meter, vote: int = 0) -> dict[str, Any]:
        from evalq_core.providers.judge import Question

        question = Question(prompt.name, prompt.instructions, prompt.content, prompt.schema)
        return self.judge.ask(question, meter, sample=vote)

    def room(self, prompt: Prompt) -> int:
        """The tokens left in the judge's window beside this prompt and its reply."""
        window = self.judge.context_tokens
        return window - prompt.usage.input_tokens - min(prompt.reply_tokens, window // 2)

    def calls(self, prompts: list[Prompt]) -> list[tuple[ModelSpec, Usage]]:
        """A dry run's entries for these prompts, each put to every vote."""
        return [(self.model, prompt.usage) for prompt in prompts] * len(self.votes)
