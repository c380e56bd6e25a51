"""A run's results as one number for each case, without the texts, so that large runs fit."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from evalq_core.analysis.summary import slice_label
from evalq_core.record import RunRecord
from evalq_core.statistics.arrays import Flags, Floats, Indices
from evalq_core.store.database import Database
from evalq_core.store.results import StepRow, case_keys, step_rows
from evalq_core.store.tables import ANSWER, Run

# Skips that the dataset causes, whatever the answer. Any other skip is the answer's doing.
DATASET_SKIPS = frozenset(
    {
        "no context",
        "no input",
        "no expected answer",
        "the expected answer is not one number",
        "the expected answer is not JSON",
    }
)


@dataclass(frozen=True, slots=True)
class MetricScores:
    """By position. `value` is the mean of a case's scored repeats, and means nothing with none.

    `scores`, `skips` and the errors count repeats. `applies` is false for a case outside the
    sample, or one for which the dataset lacks what the metric needs.
    """

    value: Floats
    scores: Floats
    skips: Floats
    scoring_errors: Floats
    target_errors: Floats
    sampled: Flags
    applies: Flags
    contradicted: Floats

    @property
    def scored(self) -> Flags:
        return self.scores > 0


@dataclass(frozen=True, slots=True)
class TargetFailures:
    """By position, the share of a case's repeats that failed."""

    for_good: Floats
    at_first: Floats


@dataclass(frozen=True)
class RunScores:
    """`slices` holds the positions of the cases by column, then value."""

    record: RunRecord
    ids: list[str]
    questions: list[str]
    metrics: dict[str, MetricScores]
    failures: TargetFailures | None = None
    slices: dict[str, dict[str, Indices]] = field(default_factory=dict)

    def positions(self) -> dict[str, int]:
        return {case_id: position for position, case_id in enumerate(self.ids)}


def load_scores(
    database: Database, run: Run, record: RunRecord, columns: Collection[str] = ()
) -> RunScores:
    ids, questions = [], []
    members: dict[str, dict[str, list[int]]] = {column: defaultdict(list) for column in columns}
    for key in case_keys(database, run, metadata=bool(columns)):
        ids.append(key.id)
        questions.append(key.question_hash)
        for column, by_label in members.items():
            by_label[slice_label(key.metadata or {}, column)].append(key.position)
    return RunScores(
        record=record,
        ids=ids,
        questions=questions,
        metrics={
            metric.name: metric_scores(step_rows(database, run, metric.name), run.cases)
            for metric in run.protocol.metrics
        },
        failures=_target_failures(database, run) if run.protocol.target else None,
        slices={
            column: {label: np.array(by_label[label]) for label in sorted(by_label)}
            for column, by_label in members.items()
        },
    )


def metric_scores(rows: Iterable[StepRow], cases: int) -> MetricScores:
    # Lists, because changing one element of an array takes several times as long.
    totals, scores, skips, scoring_errors, target_errors, contradicted = (
        [0.0] * cases for _ in range(6)
    )
    sampled, applies = np.ones((2, cases), dtype=np.bool_)
    for position, _, status, value, parts, cause, reason, _, _ in rows:
        if value is not None:
            totals[position] += value
            scores[position] += 1
            if parts and parts.get("contradicted"):
                contradicted[position] += parts["contradicted"]
        elif cause == "unsampled":
            sampled[position] = applies[position] = False
        elif status == "skipped":
            skips[position] += 1
            applies[position] &= reason not in DATASET_SKIPS
        elif status == "error":
            (target_errors if cause == "target" else scoring_errors)[position] += 1
    counts = np.array(scores)
    return MetricScores(
        value=np.array(totals) / np.maximum(counts, 1),
        scores=counts,
        skips=np.array(skips),
        scoring_errors=np.array(scoring_errors),
        target_errors=np.array(target_errors),
        sampled=sampled,
        applies=applies | (counts > 0),
        contradicted=np.array(contradicted) / np.maximum(counts, 1),
    )


def _target_failures(database: Database, run: Run) -> TargetFailures:
    for_good, at_first = np.zeros((2, run.cases))
    for row in step_rows(database, run, ANSWER):
        if row.status == "error" or row.failed_before:
            at_first[row.position] += 1
            for_good[row.position] += row.status == "error"
    repeats = run.protocol.repeats
    return TargetFailures(for_good / repeats, at_first / repeats)
