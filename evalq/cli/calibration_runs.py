"""Gets the scores that `calibrate` needs, from a file or from a stored run."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from typer import Exit

from evalq.cli.exits import UNTRUSTWORTHY
from evalq.cli.following import complete, report_runs
from evalq.cli.session import Session
from evalq_core.analysis.calibration.agreement import calibrate_run
from evalq_core.analysis.calibration.labels import Label, check_labels, require_variety
from evalq_core.analysis.calibration.result import Calibration
from evalq_core.cases.dataset import read_dataset
from evalq_core.errors import InputError
from evalq_core.loading.loader import load_benchmark
from evalq_core.loading.overrides import Overrides, impose_overrides
from evalq_core.planning.plan import Plan, plan_benchmark
from evalq_core.planning.rescoring import plan_rescore
from evalq_core.spec.gate import GateSpec
from evalq_core.store.datasets import StoredCases
from evalq_core.store.labels import labels_of
from evalq_core.store.runs import Run

_RUN_NAME = re.compile(r"latest(~\d{1,9})?|[0-9a-fA-F]{1,32}")


def calibrate_source(
    session: Session, source: str, metric: str, scorings: Sequence[Overrides], limit: int | None
) -> list[Calibration]:
    if not _RUN_NAME.fullmatch(source) or Path(source).is_file():
        return _of_file(session, Path(source), scorings, limit)
    if limit is not None:
        raise InputError("--limit applies to a file. A run is calibrated on all its labels.")
    return _of_run(session, session.find(source), metric, scorings)


def _of_file(
    session: Session, file: Path, scorings: Sequence[Overrides], limit: int | None
) -> list[Calibration]:
    """Labels are of the recorded answers, so the benchmark's targets play no part."""
    spec, path = load_benchmark(file)
    name = f"{spec.name[:180]}-calibration"
    spec = spec.model_copy(update={"name": name, "targets": [], "gate": GateSpec(), "slices": []})
    dataset = read_dataset(path, spec.encoding)
    dataset = dataset if limit is None else dataset.head(limit)
    check_labels(dataset)
    plans = [plan_benchmark(impose_overrides(spec, scoring), dataset) for scoring in scorings]
    return _calibrated(session, plans, scorings)


def _of_run(
    session: Session, run: Run, metric: str, scorings: Sequence[Overrides]
) -> list[Calibration]:
    labels = labels_of(session.database, run, metric) or None
    if labels is None and run.config.target:
        raise InputError(
            f"No answer of run {run.id} has a label for {metric}, and a `label` column cannot "
            "speak of generated answers. Label them on the pages of `evalq serve`."
        )
    if labels is None:
        check_labels(StoredCases(session.database, run.dataset_id))
    else:
        require_variety(labels)
    if metric in run.config.metric_names and not any(each.models for each in scorings):
        return [calibrate_run(session.database, run, metric, labels)]
    plans = [plan_rescore(session.database, run, scoring) for scoring in scorings]
    return _calibrated(session, plans, scorings, labels)


def _require_use_of_judges(plans: Sequence[Plan], scorings: Sequence[Overrides]) -> None:
    """Otherwise one model's figures would be taken for another's, or set beside themselves."""
    for plan, scoring in zip(plans, scorings, strict=True):
        config = plan.runs[0].config
        (metric,), judge = config.metrics, config.judge
        could_mislead = len(scorings) > 1 or (judge.is_local and metric.queue == "judge")
        if scoring.judge and could_mislead and judge.model not in metric.models:
            used = " + ".join(metric.models) or "no model"
            raise InputError(
                f"--judge {judge.model} would change nothing: {metric.name} is scored with {used}. "
                "Leave it out, or name the metric's model with --embedder or --nli."
            )


def _calibrated(
    session: Session,
    plans: Sequence[Plan],
    scorings: Sequence[Overrides],
    labels: Mapping[str, Label] | None = None,
) -> list[Calibration]:
    _require_use_of_judges(plans, scorings)
    runs = complete(session, lambda: session.engine.start(*plans))
    if unfinished := [run for run in runs if run.status != "complete"]:
        report_runs(session, unfinished)
        session.console.say("Once it is complete, give `evalq calibrate` the run's id.")
        raise Exit(UNTRUSTWORTHY)
    return [
        calibrate_run(session.database, run, run.config.metrics[0].name, labels) for run in runs
    ]
