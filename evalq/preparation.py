"""From a benchmark and what its caller asks for to a plan. Nothing is stored or spent."""

from collections.abc import Iterable
from dataclasses import replace

from evalq.engine import plan
from evalq.reports.wording import count
from evalq_core.cases.dataset import Dataset
from evalq_core.errors import InputError
from evalq_core.spec.benchmark import BenchmarkSpec
from evalq_core.spec.gate import GateSpec
from evalq_core.spec.overrides import Overrides, apply_overrides
from evalq_scheduler.planning import Plan

Prepared = tuple[Plan, Dataset]


def prepare(
    spec: BenchmarkSpec,
    dataset: Dataset,
    overrides: Overrides,
    *,
    limit: int | None = None,
    commit: str | None = None,
    environment: str | None = None,
) -> Prepared:
    spec = apply_overrides(spec, overrides)
    notes = []
    if overrides.metrics and (idle := spec.gate.metrics.keys() - {m.name for m in spec.metrics}):
        gate = GateSpec.model_validate(spec.gate.model_dump(exclude=idle))
        spec = spec.model_copy(update={"gate": gate})
        notes.append(f"The gate's rules for {', '.join(sorted(idle))} do not apply to this run.")
    if environment and spec.environments:
        environment, spec = _in_environment(spec, environment)
    # Against every case, so that a limit changes neither what is valid nor the default metrics.
    planned = plan(spec, dataset)
    if limit is not None:
        dataset = dataset.head(limit)
        notes += _must_pass_left_out(spec.gate, dataset)
    runs = [
        replace(
            new, commit=commit or None, environment=environment or None, notes=(*new.notes, *notes)
        )
        for new in planned.runs
    ]
    return Plan(runs, [*planned.warnings, *notes]), dataset


def in_groups(prepared: Iterable[Prepared]) -> list[Prepared]:
    """Files of one benchmark give one group of runs, as the targets of one file do."""
    groups: dict[str, str | None] = {}
    grouped = []
    for planned, dataset in prepared:
        runs = [
            replace(new, group_id=groups.setdefault(new.benchmark, new.group_id))
            for new in planned.runs
        ]
        grouped.append((replace(planned, runs=runs), dataset))
    return grouped


def _must_pass_left_out(gate: GateSpec, kept: Dataset) -> list[str]:
    named = {case_id for rule in gate.metrics.values() for case_id in rule.must_pass}
    if named and (left_out := named.difference(case.id for case in kept)):
        return [
            f"The limit leaves out {count(len(left_out), 'case')} that must pass, "
            "so this run cannot pass the gate."
        ]
    return []


def _in_environment(spec: BenchmarkSpec, name: str) -> tuple[str, BenchmarkSpec]:
    """A run that bears an environment's name calls that environment's URL."""
    from evalq_scheduler.triggers import aimed_at, listed_environment

    listed = listed_environment(spec, name)
    if listed is None:
        raise InputError(
            f"There is no environment {name!r}. Choose from {', '.join(spec.environments)}."
        )
    return listed, aimed_at(spec, listed)
