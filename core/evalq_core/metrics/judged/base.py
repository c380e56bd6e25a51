"""What the metrics that ask a language model have in common."""

from functools import cached_property
from typing import Any, TypeVar

from pydantic import Field

from evalq_core.metrics.options import BuiltIn, Options
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.providers.judge import Judge
from evalq_core.providers.prompt import Prompt
from evalq_core.providers.verdict import Schema
from evalq_core.spec.benchmark import RunSettings
from evalq_core.spec.model import ModelSpec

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


class Judged(BuiltIn[JudgeOptionsT]):
    queue = "judge"

    def __init__(self, options: JudgeOptionsT, settings: RunSettings) -> None:
        super().__init__(options, settings)
        self.model = options.judge or settings.judge
        self.votes = range(options.votes)

    @cached_property
    def judge(self) -> Judge:
        """The judge, made late: the registry replaces a metric whose model is a local one."""
        return Judge(self.model)

    @property
    def models(self) -> list[ModelSpec]:
        return [self.model]

    def ask(self, prompt: Prompt, call_context: CallContext, vote: int = 0) -> dict[str, Any]:
        reply = self.judge.ask(prompt, call_context, sample=vote)
        if prompt.usage.input_tokens > self.judge.context_tokens:
            call_context.note(
                f"Some prompts may be longer than the {self.judge.context_tokens:,} tokens that "
                f"{self.model.model} is taken to hold, and some servers cut a prompt silently. "
                "If it holds more, set the judge's `context_tokens`."
            )
        return reply

    def room(self, prompt: Prompt) -> int:
        """The tokens left in the judge's window beside this prompt and its reply."""
        window = self.judge.context_tokens
        return window - prompt.usage.input_tokens - min(prompt.reply_tokens, window // 2)

    def calls(self, prompts: list[Prompt]) -> list[tuple[ModelSpec, Usage]]:
        """A dry run's entries for these prompts, each put to every vote."""
        return [(self.model, prompt.usage) for prompt in prompts] * len(self.votes)
