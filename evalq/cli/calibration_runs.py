"""Gets the scores that `calibrate` needs, from a file or from a stored run."""

import re
from collections.abc import Sequence
from pathlib import Path

from typer import Exit

from evalq.calibration import plan_for_dataset, plan_for_run, start_calibration
from evalq.cli.exits import UNTRUSTWORTHY
from evalq.cli.following import complete, report_runs
from evalq.cli.session import Session
from evalq_core.analysis.calibration.agreement import calibrate_run
from evalq_core.analysis.calibration.result import Calibration
from evalq_core.errors import InputError, NotFound
from evalq_core.loading.loader import load_benchmark
from evalq_core.loading.overrides import Overrides
from evalq_core.planning.reading import read_cases
from evalq_core.store.runs import Run

_RUN_NAME = re.compile(r"latest(~\d{1,9})?|[0-9a-fA-F]{1,32}")


def calibrate_source(
    session: Session,
    source: str,
    metric: str,
    scorings: Sequence[Overrides],
    limit: int | None,
    random_labels: bool,
) -> list[Calibration]:
    if (run := _run_named(session, source)) is None:
        spec, path = load_benchmark(Path(source))
        dataset = read_cases(path, spec.encoding, spec.columns)
        dataset = dataset if limit is None else dataset.head(limit)
        plans = plan_for_dataset(spec, dataset, scorings, random_labels)
    elif limit is not None:
        raise InputError("--limit applies to a file. A run is calibrated on all its labels.")
    elif not (plans := plan_for_run(session.database, run, metric, scorings, random_labels)):
        return [calibrate_run(session.database, run, metric, random_labels=random_labels)]
    runs = complete(session, lambda: start_calibration(session.engine, plans))
    if unfinished := [run for run in runs if run.status != "complete"]:
        report_runs(session, unfinished)
        session.console.say("Once it is complete, give `evalq calibrate` the run's id.")
        raise Exit(UNTRUSTWORTHY)
    return [
        calibrate_run(
            session.database, run, run.config.metrics[0].name, random_labels=random_labels
        )
        for run in runs
    ]


def _run_named(session: Session, source: str) -> Run | None:
    """None for a file, which is what any name is taken for that fits no run."""
    if Path(source).is_file():
        return None
    try:
        return session.find(source)
    except NotFound:
        if _RUN_NAME.fullmatch(source):
            raise
        return None
