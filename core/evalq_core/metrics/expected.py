"""Scoring against a case's expected answers, of which the best one counts."""

from abc import abstractmethod

from evalq_core.cases.case import Answer, Case
from evalq_core.metrics.base import NO_EXPECTED, Score, Skip
from evalq_core.metrics.options import BuiltIn, OptionsT
from evalq_core.providers.call_context import CallContext


def acceptable(case: Case) -> list[str]:
    """A blank expected answer is a gap in the dataset, and not something to match."""
    return [text for text in case.acceptable if text.strip()]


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
