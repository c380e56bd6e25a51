"""The relevance metric: does the answer address the question, only it, and all of it?"""

from contextlib import suppress

from evalq_core.cases.case import Answer, Case
from evalq_core.errors import ContextTooLong
from evalq_core.metrics.base import NO_INPUT, Score, Skip
from evalq_core.metrics.judged.base import Judged, JudgeOptions
from evalq_core.metrics.judged.criteria import Criterion, describe, rating_prompt, tally
from evalq_core.metrics.judged.quoting import QUOTING_RULE, joined, quoted, quoted_input
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.providers.prompt import Prompt
from evalq_core.spec.model import ModelSpec

_DESCRIPTIONS = {
    "directness": "5 answers the very question asked, plainly; 3 answers it only by implication; "
    "0 is evasive, a refusal or about something else.",
    "focus": "5 holds nothing that was not asked for; 3 has clear padding or digressions; "
    "0 is almost all unasked-for.",
    "completeness": "5 covers every part of the question; 3 covers about half; 0 covers none.",
}
CRITERIA = [
    Criterion(name=name, description=description, direction="higher_is_better")
    for name, description in _DESCRIPTIONS.items()
]
INSTRUCTIONS = f"""\
Rate how relevant the answer is to the question, on each criterion separately:
{describe(CRITERIA)}
Do not rate truth or style, and do not reward length. A context, if given, only shows what the \
answer could draw on. For each criterion give a one-sentence reason, then a whole-number score.
{QUOTING_RULE}"""


class Relevance(Judged[JudgeOptions]):
    needs = frozenset({"input"})

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        if not case.input:
            return NO_INPUT
        if not answer.text.strip():
            nothing = {"score": 0, "reason": "The answer is empty."}
            return tally(CRITERIA, [dict.fromkeys(_DESCRIPTIONS, nothing)])
        whole = _prompt(case, answer)
        if not answer.context:
            return self._rate(whole, call_context)
        if self.room(whole) >= 0:
            with suppress(ContextTooLong):
                return self._rate(whole, call_context)
        # The context is only background here, and a part of it would mislead.
        score = self._rate(_prompt(case, Answer(answer.text)), call_context)
        return Score(score.value, {**score.details, "context_left_out": True}, score.parts)

    def estimate(self, case: Case, answer: Answer) -> list[tuple[ModelSpec, Usage]]:
        if not case.input or not answer.text.strip():
            return []
        whole = _prompt(case, answer)
        return self.calls([whole if self.room(whole) >= 0 else _prompt(case, Answer(answer.text))])

    def _rate(self, prompt: Prompt, call_context: CallContext) -> Score:
        return tally(CRITERIA, [self.ask(prompt, call_context, vote) for vote in self.votes])


def _prompt(case: Case, answer: Answer) -> Prompt:
    context = [quoted("context", joined(answer.context))] if answer.context else []
    blocks = [*context, *quoted_input(case), quoted("answer", answer.text)]
    return rating_prompt("relevance", INSTRUCTIONS, blocks, CRITERIA)
