"""Gives a metric the results of an agent's tools as its context."""

from collections.abc import Set
from dataclasses import replace

from evalq_core.cases.case import Answer, Case
from evalq_core.cases.transcript import as_messages, tool_calls_of
from evalq_core.metrics.base import Metric, Score, Skip
from evalq_core.providers.call_context import CallContext, Usage
from evalq_core.spec.model import ModelSpec


class OnToolResults(Metric):
    reads_transcript = True

    def __init__(self, metric: Metric, *, with_passages: bool) -> None:
        self.version, self.queue = metric.version, metric.queue
        self._metric, self._with_passages = metric, with_passages

    @property
    def models(self) -> list[ModelSpec]:
        return self._metric.models

    def lacks(self, columns: Set[str], metadata_columns: Set[str]) -> list[str]:
        return []

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        if (grounded := self._grounded(case, answer)) is None:
            return Skip("no tool results")
        return self._metric.score(case, grounded, call_context)

    def estimate(self, case: Case, answer: Answer) -> list[tuple[ModelSpec, Usage]]:
        return self._metric.estimate(case, self._grounded(case, answer) or answer)

    def _grounded(self, case: Case, answer: Answer) -> Answer | None:
        """None when nothing says what the tools returned, or that none was called."""
        calls = tool_calls_of(answer.messages or as_messages(case.input))
        results = [
            f"{call.name}({call.raw_arguments}) {'failed' if call.is_error else 'returned'}: "
            f"{call.result}"
            for call in calls
            if call.result is not None
        ]
        passages = answer.context if self._with_passages else None
        if not results and passages is None and (calls or not answer.messages):
            return None
        return replace(answer, context=[*(passages or ()), *results])
