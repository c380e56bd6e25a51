"""Whether the user got what they wanted, judged over the whole conversation."""

from pydantic import Field

from evalq_core.cases.case import Answer, Case
from evalq_core.metrics.base import NO_INPUT, Score, Skip
from evalq_core.metrics.judged.base import TEXT, Judged, JudgeOptions, one_of, record
from evalq_core.metrics.judged.conversation import ConversationReader
from evalq_core.metrics.judged.quoting import QUOTING_RULE, quoted
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.providers.judge import judge_prompt
from evalq_core.providers.prompt import Prompt
from evalq_core.spec.model import ModelSpec

INSTRUCTIONS = f"""\
Read a conversation between a user and an assistant. Decide whether the user's goal was reached \
by the end. A promise is not enough. Believe a tool's result over the assistant's words.
{QUOTING_RULE}
Reply in JSON, with two keys:
- "reason": one sentence that says what the assistant did or answered
- "verdict": "reached" if all of the goal was done or answered, or "not_reached" if some or all \
of it was not"""
_QUESTION = "Say what the assistant did or answered, and then whether the goal was reached."
_UNSTATED = "What the user asks for in the conversation."
_SCHEMA = record(reason=TEXT, verdict=one_of("reached", "not_reached"))
_REPLY_TOKENS = 80


class GoalOptions(JudgeOptions):
    goal: str | None = Field(default=None, min_length=1)


class GoalReached(Judged[GoalOptions]):
    reads_transcript = True

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        if not (self.options.goal or case.goal or case.input or answer.messages):
            return NO_INPUT
        replies, details = self._reader(case).ask(case, answer, call_context)
        verdicts = [reply["verdict"] for reply in replies]
        value = verdicts.count("reached") / len(verdicts)
        details = replies[verdicts.index("reached" if value > 0.5 else "not_reached")] | details
        if len(replies) == 1:
            return Score(value, details)
        parts = {"disagreement": float(0 < value < 1)}
        return Score(value, details | {"votes": verdicts} | parts, parts)

    def estimate(self, case: Case, answer: Answer) -> list[tuple[ModelSpec, Usage]]:
        return [(self.model, prompt.usage) for prompt in self._reader(case).prompts(case, answer)]

    def _reader(self, case: Case) -> ConversationReader:
        goal = self.options.goal or case.goal or _UNSTATED

        def question(conversation: list[str]) -> Prompt:
            blocks = [*conversation, "The user's goal:", quoted("goal", goal), _QUESTION]
            return judge_prompt("goal_reached", INSTRUCTIONS, blocks, _SCHEMA, _REPLY_TOKENS)

        return ConversationReader(self, f"Whether the user's goal is reached: {goal}", question)
