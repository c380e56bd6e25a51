"""From a benchmark and what its caller asks for to a plan. Nothing is stored or spent."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from evalq.engine import plan
from evalq.reports.wording import count
from evalq_core.cases.dataset import Dataset
from evalq_core.errors import InputError
from evalq_core.spec.benchmark import BenchmarkSpec
from evalq_core.spec.gate import GateSpec
from evalq_core.spec.overrides import Overrides, apply_overrides, own_model
from evalq_core.spec.run_config import RunConfig
from evalq_core.store.creation import NewRun
from evalq_scheduler.planning import Plan, with_gate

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
    as_written, spec = spec, apply_overrides(spec, overrides)
    if overrides.metrics:
        checkable = as_written.gate_for([metric.name for metric in spec.metrics])
        spec = spec.model_copy(update={"gate": checkable})
    if environment and spec.environments:
        environment, spec = _in_environment(spec, environment)
    # Against every case, so that a limit changes neither what is valid nor the default metrics.
    planned = plan(spec, dataset)
    notes = list(_own_models(planned.runs[0].config, overrides))
    limited_from = None
    if limit is not None and limit < len(dataset):
        limited_from, dataset = len(dataset), dataset.head(limit)
        notes += _must_pass_left_out(spec.gate, dataset)
    runs = [
        replace(
            with_gate(new, as_written.gate),
            commit=commit or None,
            environment=environment or None,
            limited_from=limited_from,
        )
        for new in planned.runs
    ]
    runs = [
        replace(new, notes=(*new.notes, *notes, *_stale_label(new, as_written, overrides)))
        for new in runs
    ]
    return Plan(runs, list(dict.fromkeys(note for new in runs for note in new.notes))), dataset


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


def _own_models(config: RunConfig, overrides: Overrides) -> Iterator[str]:
    """Names the metrics that pass over a model that was asked for, and refuses it if all do."""
    for role in overrides.models:
        asked: str = getattr(config, role).model
        keeping = ", ".join(
            f"{metric.name} ({own})"
            for metric in config.metrics
            if (own := own_model(metric.spec, role)) not in (None, asked)
        )
        if not keeping:
            continue
        if all(asked not in metric.models for metric in config.metrics):
            raise InputError(
                f"No metric would use --{role} {asked}, since each has its own: {keeping}. "
                f"Change the metric's `{role}` in the benchmark, or leave out --{role}."
            )
        yield f"--{role} {asked} does not apply to the metrics with their own: {keeping}."


def _stale_label(new: NewRun, as_written: BenchmarkSpec, overrides: Overrides) -> Iterator[str]:
    if overrides.system is None or new.prompt_version is None:
        return
    prompts = [
        (target.prompt_version or as_written.prompt_version, getattr(target, "system", None))
        for target in as_written.targets
    ] or [(as_written.prompt_version, None)]
    if any(label == new.prompt_version and text != overrides.system for label, text in prompts):
        yield (
            f"The system prompt was replaced, so this is not the benchmark's {new.prompt_version}. "
            "Give it a label of its own with --prompt-version."
        )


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
