"""From a file and the options to a plan. Nothing is stored or spent."""

from dataclasses import replace
from pathlib import Path

from evalq.cli.session import Session
from evalq.engine import plan
from evalq_core.cases.dataset import Dataset, read_dataset
from evalq_core.spec.loader import load_benchmark
from evalq_core.spec.overrides import Overrides
from evalq_scheduler.planning import Plan


def prepare(
    session: Session, file: Path, overrides: Overrides, limit: int | None
) -> tuple[Plan, Dataset]:
    spec, path = load_benchmark(file, overrides)
    dataset = read_dataset(path)
    if limit is not None:
        dataset = dataset.head(limit)
    return plan(spec, dataset), dataset


def labelled(planned: Plan, commit: str | None, environment: str | None) -> Plan:
    labels = {"commit": commit or None, "environment": environment or None}
    return replace(planned, runs=[replace(new, **labels) for new in planned.runs])


def report_estimates(session: Session, planned: Plan, dataset: Dataset) -> None:
    from evalq.views.estimate import estimates_page
    from evalq_scheduler.estimate import estimate_run

    for warning in planned.warnings:
        session.console.warn(warning)
    estimates = [estimate_run(new, dataset, len(dataset)) for new in planned.runs]
    session.report(
        estimates if len(estimates) > 1 else estimates[0], lambda _: estimates_page(estimates)
    )
