"""How well one metric of a run agrees with people's labels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from evalq_core.analysis.calibration.labels import Label, labels_in, read_labels
from evalq_core.analysis.calibration.result import Calibration, Disagreement
from evalq_core.analysis.case_changes import repeats_at, telling_repeat, texts_of
from evalq_core.analysis.case_scores import metric_scores
from evalq_core.analysis.pairing import cases, lowest_first
from evalq_core.analysis.records import record_of
from evalq_core.errors import InputError
from evalq_core.jsontext import well_formed
from evalq_core.record import RunRecord
from evalq_core.spec.model import LOCAL_PREFIX
from evalq_core.statistics import agreement
from evalq_core.statistics.arrays import Floats, Indices
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, case_keys
from evalq_core.store.records import may_have_used_cache
from evalq_core.store.schema.tables import Run

DISAGREEMENTS_SHOWN = 10
_FEW_CASES = 30


def calibrate_run(
    database: Database, run: Run, metric: str, labels: Mapping[str, Label] | None = None
) -> Calibration:
    """Measures a metric against labels.

    `labels` go by case id, and are by default those of the dataset's `label` column.
    """
    record = record_of(database, run)
    if metric not in record.scorers:
        raise InputError(
            f"Run {run.id} was not scored for {metric!r}. It has {', '.join(record.scorers)}."
        )
    ids, given = _ids_and_labels(database, run, labels)
    truth = read_labels(given.items())
    labelled = np.array([case_id in truth for case_id in ids])
    scores = metric_scores(database, run, metric)
    failed = ~scores.scored & (scores.scoring_errors + scores.target_errors > 0)
    skipped = ~scores.scored & ~failed & ((scores.skips > 0) | ~scores.sampled)
    # In the order of their ids, so that the resamples do not depend on the dataset's.
    in_use = sorted(np.flatnonzero(labelled & scores.scored), key=ids.__getitem__)
    positions = np.array(in_use, dtype=np.intp)
    values, marks = scores.value[positions], np.array([truth[ids[at]] for at in positions])

    figures = _agreement(values, marks)
    gaps = _gaps(values, marks, figures.get("threshold"))
    worst = lowest_first(positions[gaps > 0], -gaps[gaps > 0], DISAGREEMENTS_SHOWN)
    repeats = repeats_at(database, run, worst)
    cost, notes = record.cost.scoring, _notes(record, values, marks)
    is_remote = not all(name.startswith(LOCAL_PREFIX) for name in record.scorers[metric]["models"])
    if cost is not None and is_remote and may_have_used_cache(database, run, metric):
        notes.append(
            f"Some scores came from the cache or needed no call, so the {cost:.2g} USD that this "
            "run paid is not the model's cost. Measure that with --no-cache."
        )
        cost = None
    return Calibration(
        run=run.id,
        metric=metric,
        judge=" + ".join(record.scorers[metric]["models"]) or None,
        cost=cost,
        cases=len(truth),
        scored=positions.size,
        skipped=int((labelled & skipped).sum()),
        errors=int((labelled & failed).sum()),
        unlabelled=run.cases - len(truth),
        **figures,
        disagreements=[
            _disagreement(
                metric,
                repeats[at],
                given[ids[at]],
                float(scores.value[at]),
                overrated=truth[ids[at]] < marks.mean(),
            )
            for at in worst
        ],
        notes=notes,
        problems=_problems(record, metric, marks),
    )


def _ids_and_labels(
    database: Database, run: Run, labels: Mapping[str, Label] | None
) -> tuple[list[str], dict[str, Any]]:
    ids: list[str] = []
    given: dict[str, Any] = {}
    for key in case_keys(database, run, metadata=labels is None):
        ids.append(key.id)
        if labels is None:
            given |= dict(labels_in([(key.id, key.metadata or {})]))
        elif key.id in labels:
            given[key.id] = labels[key.id]
    return ids, given


def _agreement(values: Floats, marks: Floats) -> dict[str, Any]:
    """The figures that apply, by name, with their intervals under `ci95`."""
    measures: dict[str, Callable[[Indices], float | None]] = {
        "spearman": lambda rows: agreement.spearman(values[rows], marks[rows])
    }
    figures: dict[str, Any] = {"ci95": {}}
    if np.unique(marks).size == 2:
        good = marks == marks.max()
        measures["auroc"] = lambda rows: agreement.auroc(values[rows], good[rows])
        if (passed := agreement.held_out_passes(values, good)) is not None:
            figures["threshold"] = agreement.best_threshold(values, good)
            measures["kappa"] = lambda rows: agreement.kappa(passed[rows], good[rows])
            measures["balanced_accuracy"] = lambda rows: agreement.balanced_accuracy(
                passed[rows], good[rows]
            )
    for name, measure in measures.items():
        figures[name] = measure(np.arange(values.size))
        if figures[name] is not None:
            interval = agreement.bootstrap_interval(measure, values.size)
            # Where every resample agrees, the bootstrap says nothing of the uncertainty.
            if interval and interval[1] - interval[0] > 1e-9:
                figures["ci95"][name] = interval
    return figures


def _gaps(values: Floats, marks: Floats, threshold: float | None) -> Floats:
    """How badly each score disagrees with its label: above 0 only when it does."""
    if threshold is not None:
        good = marks == marks.max()
        return np.where((values >= threshold) != good, 1 + np.abs(values - threshold), 0.0)
    # A score disagrees when its rank lies outside the ranks that its label's ties share.
    _, group, ties = np.unique(marks, return_inverse=True, return_counts=True)
    distance: Floats = np.abs(agreement.ranks(values) - agreement.ranks(marks))
    return distance - (ties[group] - 1) / 2


def _disagreement(
    metric: str, repeats: list[CaseResult], label: Label, score: float, *, overrated: bool
) -> Disagreement:
    shown = telling_repeat(metric, repeats, best=overrated)
    return Disagreement(
        id=shown.case.id,
        label=label,
        score=score,
        output=shown.output and well_formed(shown.output),
        **texts_of(shown.case),
        details=shown.scores[metric].details or {},
    )


def _notes(record: RunRecord, values: Floats, marks: Floats) -> list[str]:
    notes = []
    if np.unique(marks).size > 2:
        notes.append("The labels are graded, so the figures that need two classes do not apply.")
    if values.size > 1 and np.ptp(values) == 0:
        notes.append("The metric gave every case the same score.")
    if 0 < values.size < _FEW_CASES:
        notes.append(f"The figures rest on only {cases(values.size)}, so they are rough.")
    if len(record.scorers) > 1:
        notes.append("The cost is that of all the run's metrics.")
    return notes


def _problems(record: RunRecord, metric: str, marks: Floats) -> list[str]:
    others = tuple(f"{name}: " for name in record.scorers if name != metric)
    problems = [problem for problem in record.problems if not problem.startswith(others)]
    if not marks.size:
        problems.append("No case has both a label and a score.")
    elif np.ptp(marks) == 0:
        problems.append("Every scored case has the same label. Label both good and bad answers.")
    return problems
