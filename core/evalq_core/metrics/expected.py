"""Scoring against a case's expected answers, of which the best one counts."""

from abc import abstractmethod
from string import ascii_uppercase

from evalq_core.cases.case import Answer, Case
from evalq_core.cases.choices import options_of, picked_option, right_options
from evalq_core.metrics.base import NO_EXPECTED, Score, Skip
from evalq_core.metrics.options import BuiltIn, OptionsT
from evalq_core.providers.call_context import CallContext


def acceptable(case: Case) -> list[str]:
    """A blank expected answer is a gap in the dataset, and not something to match."""
    return [text for text in case.acceptable if text.strip()]


def spelt_out(case: Case) -> list[str]:
    """The acceptable answers, with the right options as "B. Cod" for a multiple-choice case."""
    options = options_of(case)
    right = sorted(right_options(case, options))
    return [f"{ascii_uppercase[at]}. {options[at]}" for at in right] or acceptable(case)


def choice_score(case: Case, answer: Answer) -> Score | None:
    """Whether the answer picks a right option, or None if the case is not multiple choice."""
    options = options_of(case)
    if not (right := right_options(case, options)):
        return None
    picked = picked_option(answer.text, options)
    if picked is None:
        return Score(0.0, {"reason": "The answer names no one option."})
    return Score(
        float(picked in right), {"picked": f"{ascii_uppercase[picked]}. {options[picked]}"}
    )


class ReferenceMetric(BuiltIn[OptionsT]):
    """A free metric that compares the answer with one expected answer at a time."""

    needs = frozenset({"expected"})

    @abstractmethod
    def compare(self, output: str, expected: str) -> Score | Skip: ...

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        results = [self.compare(answer.text, expected) for expected in acceptable(case)]
        if scores := [result for result in results if isinstance(result, Score)]:
            return max(scores, key=lambda score: score.value)
        return results[0] if results else NO_EXPECTED
