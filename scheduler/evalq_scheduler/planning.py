"""Validates a benchmark against its dataset and freezes it into runs. It stores nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from evalq_core import usercode
from evalq_core.cases.case import Case
from evalq_core.cases.text import slice_label
from evalq_core.errors import InputError
from evalq_core.metrics.registry import build_metric, check_metrics, default_metrics, freeze_metric
from evalq_core.providers.prices import is_priced
from evalq_core.spec.benchmark import BenchmarkSpec, RunSettings
from evalq_core.spec.gate import GateSpec
from evalq_core.spec.model import ModelSpec
from evalq_core.spec.run_config import RunConfig
from evalq_core.spec.target import ApplicationTarget, ModelTarget, PythonTarget, TargetSpec
from evalq_core.store.creation import NewRun, new_id
from evalq_core.targets.build import build_target, check_columns
from evalq_scheduler.mix_ups import prompt_warnings, refuse_a_bare_path

MAX_SLICE_VALUES = 200


class Cases(Protocol):
    """A dataset, fresh from its file or stored."""

    @property
    def columns(self) -> frozenset[str]: ...
    @property
    def metadata_columns(self) -> Iterable[str]: ...
    def __iter__(self) -> Iterator[Case]: ...


@dataclass(frozen=True, slots=True)
class Plan:
    """One run for each target, all in one group."""

    runs: list[NewRun]
    warnings: list[str]


def plan_benchmark(spec: BenchmarkSpec, cases: Cases) -> Plan:
    settings = {name: getattr(spec, name) for name in RunSettings.model_fields}
    brings_context = any(isinstance(target, ApplicationTarget) for target in spec.targets)
    metrics = spec.metrics or default_metrics(
        cases.columns, spec, bool(spec.targets), brings_context
    )
    metadata_columns = sorted(cases.metadata_columns)
    warnings = check_metrics(metrics, spec, cases.columns, metadata_columns, brings_context)
    spec.gate.check([m.name for m in metrics], (case.id for case in cases), metadata_columns)
    check_slices(spec.slices, cases)
    if spec.repeats > 1 and not spec.targets:
        warnings.append("With no target, every repeat scores the same recorded output.")
    scoring = RunConfig(**settings, metrics=[freeze_metric(metric, spec) for metric in metrics])
    for model in _models_of(scoring):
        refuse_a_bare_path(model, spec.code_root)
    shared = NewRun(
        benchmark=spec.name,
        config=scoring,
        prompt_version=spec.prompt_version,
        concurrency=spec.concurrency,
        max_cost=spec.max_cost,
        group_id=new_id(),
        notes=tuple(warnings),
    )
    runs = [_with_target(shared, target, metadata_columns) for target in spec.targets] or [shared]
    if spec.max_cost is not None:
        for run in runs:
            require_prices(run.config)
    return Plan(runs, list(dict.fromkeys(note for run in runs for note in run.notes)))


def with_gate(run: NewRun, gate: GateSpec) -> NewRun:
    """For rules that the plan could not check, as when it was asked for other metrics."""
    notes = run.notes
    if idle := [name for name in gate.metrics if name not in run.config.metric_names]:
        notes += (
            f"The gate has rules for {', '.join(idle)}, which this run does not score, "
            "so it cannot pass.",
        )
    return replace(run, config=run.config.model_copy(update={"gate": gate}), notes=notes)


def require_prices(config: RunConfig) -> None:
    for model in _models_of(config):
        if not is_priced(model):
            raise InputError(
                f"A cost cap needs a price for {model.model}, and none is known. In the benchmark "
                f"file, write the model as {{model: {model.model}, price: {{input: 1.0, output: "
                "4.0}} with its dollars per million tokens, or leave out the cap."
            )


def require_portable_code(config: RunConfig) -> None:
    """Other processes cannot import a notebook's functions."""
    references = [metric.spec.kind for metric in config.metrics]
    if isinstance(config.target, PythonTarget):
        references.append(config.target.python)
    for reference in references:
        if not usercode.is_portable(reference):
            raise InputError(
                f"{reference.removeprefix(usercode.IN_PROCESS)} exists only in this process. "
                "Move it to a module that the workers can import."
            )


def _with_target(run: NewRun, target: TargetSpec, metadata_columns: list[str]) -> NewRun:
    check_columns(target, metadata_columns)
    version = build_target(target, run.config.code_root).version
    notes = run.notes
    if isinstance(target, ModelTarget):
        notes += tuple(prompt_warnings(target, run.config.code_root))
    return replace(
        run,
        config=run.config.model_copy(update={"target": target, "target_version": version}),
        model=target.label,
        prompt_version=target.prompt_version or run.prompt_version,
        notes=notes,
    )


def _models_of(config: RunConfig) -> Iterator[ModelSpec]:
    if isinstance(config.target, ModelTarget):
        yield config.target
    for metric in config.metrics:
        yield from build_metric(metric.spec, config).models


def check_slices(columns: list[str], cases: Cases) -> None:
    known = sorted(cases.metadata_columns)
    labels: dict[str, set[str]] = {column: set() for column in columns}
    for column in columns:
        if column not in known:
            raise InputError(
                f"slices: the dataset has no metadata column {column!r}. "
                f"It has: {', '.join(known) or 'none'}."
            )
    for case in cases if columns else ():
        for column, seen in labels.items():
            seen.add(slice_label(case.metadata, column))
            if len(seen) > MAX_SLICE_VALUES:
                raise InputError(
                    f"slices: {column!r} has more than {MAX_SLICE_VALUES} different values. "
                    "Slice by a column that groups cases, such as a language or a topic."
                )
