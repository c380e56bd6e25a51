"""From a benchmark and what its caller asks for to a plan. Nothing is stored or spent."""

from dataclasses import replace

from evalq.engine import plan
from evalq_core.cases.dataset import Dataset
from evalq_core.errors import InputError
from evalq_core.spec.benchmark import BenchmarkSpec
from evalq_core.spec.gate import GateSpec
from evalq_core.spec.overrides import Overrides, apply_overrides
from evalq_scheduler.planning import Plan


def prepare(
    spec: BenchmarkSpec,
    dataset: Dataset,
    overrides: Overrides,
    *,
    limit: int | None = None,
    commit: str | None = None,
    environment: str | None = None,
) -> tuple[Plan, Dataset]:
    spec = apply_overrides(spec, overrides)
    notes = []
    if overrides.metrics and (idle := spec.gate.metrics.keys() - {m.name for m in spec.metrics}):
        gate = GateSpec.model_validate(spec.gate.model_dump(exclude=idle))
        spec = spec.model_copy(update={"gate": gate})
        notes.append(f"The gate's rules for {', '.join(sorted(idle))} do not apply to this run.")
    if environment and spec.environments:
        environment, spec = _in_environment(spec, environment)
    if limit is not None:
        dataset = dataset.head(limit)
    planned = plan(spec, dataset)
    runs = [
        replace(
            new, commit=commit or None, environment=environment or None, notes=(*new.notes, *notes)
        )
        for new in planned.runs
    ]
    return Plan(runs, [*planned.warnings, *notes]), dataset


def _in_environment(spec: BenchmarkSpec, name: str) -> tuple[str, BenchmarkSpec]:
    """A run that bears an environment's name calls that environment's URL."""
    from evalq_scheduler.triggers import aimed_at, listed_environment

    listed = listed_environment(spec, name)
    if listed is None:
        raise InputError(
            f"There is no environment {name!r}. Choose from {', '.join(spec.environments)}."
        )
    return listed, aimed_at(spec, listed)
