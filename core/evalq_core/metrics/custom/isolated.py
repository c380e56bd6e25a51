"""A user's metric that is imported and run in child processes only."""

from collections.abc import Set
from functools import partial

from evalq_core import usercode
from evalq_core.cases.case import Answer, Case
from evalq_core.metrics.base import NO_CONTEXT, Metric, Score, Skip
from evalq_core.metrics.custom.metric import CustomMetric, too_slow
from evalq_core.processes.steps import ChildStep, Description, describe, require_version
from evalq_core.providers.call_context import CallContext
from evalq_core.spec.metric import MetricSpec


def custom_metric(spec: MetricSpec, code_root: str | None) -> Metric:
    in_this_process = usercode.is_callers(spec.kind, code_root)
    return CustomMetric(spec, code_root) if in_this_process else IsolatedMetric(spec, code_root)


class IsolatedMetric(Metric):
    """Stands in for a `CustomMetric`."""

    def __init__(self, spec: MetricSpec, code_root: str | None) -> None:
        self._found = found = describe(spec.kind, partial(_describe, spec, code_root))
        self.version, self.reads_transcript = found.version, found.reads_transcript
        maker = partial(_make, spec, code_root, found.version)
        self._step = ChildStep(spec.kind, "scoring", maker, found.timeout, too_slow(found.timeout))

    def lacks(self, columns: Set[str], metadata_columns: Set[str]) -> list[str]:
        return sorted(self._found.required - columns)

    def score(self, case: Case, answer: Answer, call_context: CallContext) -> Score | Skip:
        return score_in_child(self._step, case, answer, call_context)


def score_in_child(
    step: ChildStep, case: Case, answer: Answer, call_context: CallContext
) -> Score | Skip:
    outcome: Score | Skip = step.call("score", (case, answer), call_context)
    # It is known by its identity, which a copy has lost.
    return NO_CONTEXT if outcome == NO_CONTEXT else outcome


def _describe(spec: MetricSpec, code_root: str | None) -> Description:
    metric = CustomMetric(spec, code_root)
    required = frozenset(metric.lacks(set(), set()))
    files = usercode.files_of(spec.kind, code_root)
    return Description(metric.version, metric.timeout, files, required, metric.reads_transcript)


def _make(spec: MetricSpec, code_root: str | None, version: str) -> CustomMetric:
    metric = CustomMetric(spec, code_root)
    require_version(spec.kind, metric.version, version)
    metric.prepare()
    return metric
