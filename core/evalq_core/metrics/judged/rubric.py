"""Criteria of the user's own, rated by a judge."""

from collections.abc import Set
from typing import Any, Literal

from pydantic import Field, field_validator

from evalq_core.cases.case import Answer, Case
from evalq_core.metrics.base import NO_CONTEXT, NO_EXPECTED, Score, Skip
from evalq_core.metrics.expected import acceptable
from evalq_core.metrics.judged.base import Judged, JudgeOptions
from evalq_core.metrics.judged.criteria import Criterion, describe, rating_prompt, tally
from evalq_core.metrics.judged.quoting import QUOTING_RULE, joined, quoted, quoted_input
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.providers.prompt import Prompt
from evalq_core.spec.model import ModelSpec

# The judge is not told which end is good: it reports how much, and the code does the turning.
INSTRUCTIONS = """\
Rate the answer on each criterion separately. Unless a criterion says what its scores mean, the \
lowest means that it does not hold at all and the highest that it holds fully, whether it \
describes a merit or a fault.
{criteria}
For each criterion give a one-sentence reason, then a whole-number score.
{rule}"""


class RubricOptions(JudgeOptions):
    criteria: list[Criterion] = Field(min_length=1, max_length=30)
    show: list[Literal["context", "expected"]] = Field(default_factory=list)

    @field_validator("criteria", mode="before")
    @classmethod
    def _accept_a_mapping(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return [
            {"name": name, **(body if isinstance(body, dict) else {"description": body})}
            for name, body in given.items()
        ]

    @field_validator("criteria")
    @classmethod
    def _names_differ(cls, criteria: list[Criterion]) -> list[Criterion]:
        names = [criterion.name for criterion in criteria]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two criteria are named {repeated[0]!r}")
        return criteria


class Rubric(Judged[RubricOptions]):
    def lacks(self, columns: Set[str], metadata_columns: Set[str]) -> list[str]:
        return [column for column in self.options.show if column not in columns]

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        prompt = self._prompt(case, answer)
        if isinstance(prompt, Skip):
            return prompt
        return tally(
            self.options.criteria, [self.ask(prompt, call_context, vote) for vote in self.votes]
        )

    def estimate(self, case: Case, answer: Answer) -> list[tuple[ModelSpec, Usage]]:
        prompt = self._prompt(case, answer)
        return [] if isinstance(prompt, Skip) else self.calls([prompt])

    def _prompt(self, case: Case, answer: Answer) -> Prompt | Skip:
        blocks = quoted_input(case)
        if "expected" in self.options.show:
            if not acceptable(case):
                return NO_EXPECTED
            blocks += [quoted("expected", text) for text in acceptable(case)]
        if "context" in self.options.show:
            if answer.context is None:
                return NO_CONTEXT
            blocks.insert(0, quoted("context", joined(answer.context)))
        criteria = self.options.criteria
        instructions = INSTRUCTIONS.format(criteria=describe(criteria), rule=QUOTING_RULE)
        blocks.append(quoted("answer", answer.text))
        return rating_prompt("rubric", instructions, blocks, criteria)
