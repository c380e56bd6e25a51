"""Plans a new run that scores an earlier run's answers again."""

from dataclasses import replace
from pathlib import Path

from evalq_core.errors import InputError
from evalq_core.loading.loader import BENCHMARK_SUFFIXES, load_settings
from evalq_core.loading.overrides import Overrides, impose_overrides
from evalq_core.planning.plan import Plan, plan_benchmark, with_gate
from evalq_core.spec.benchmark import BenchmarkSpec, RunSettings
from evalq_core.spec.gate import GateSpec
from evalq_core.store.database import Database
from evalq_core.store.datasets import StoredCases
from evalq_core.store.queries.results import step_rows
from evalq_core.store.runs import require_benchmark_run
from evalq_core.store.schema.tables import ANSWER, Run

_FROM_FILE = (
    "metrics",
    "judge",
    "embedder",
    "nli",
    "code_root",
    "cache",
    "concurrency",
    "max_cost",
)


def require_all_answers(database: Database, run: Run) -> None:
    """Refuses a run that is still short of answers, as one that stopped early is."""
    if any(row.status not in ("answered", "error") for row in step_rows(database, run, ANSWER)):
        raise InputError(
            f"Run {run.id} has not generated all its answers. "
            f"Finish it with `evalq resume {run.id}`."
        )


def plan_rescore(
    database: Database, source: Run, overrides: Overrides, file: Path | None = None
) -> Plan:
    """Plans the run, with metrics at today's versions. Only overrides of the scoring apply.

    The metrics and their models are the benchmark `file`'s, or else those stored with the run.
    """
    require_benchmark_run(source, "rescored")
    require_all_answers(database, source)
    config = source.config
    spec = BenchmarkSpec(
        **{name: getattr(config, name) for name in RunSettings.model_fields},
        name=source.benchmark,
        metrics=[metric.spec for metric in config.metrics],
        concurrency=source.concurrency,
    )
    notes: tuple[str, ...] = ()
    if file is not None:
        if file.suffix.lower() not in BENCHMARK_SUFFIXES:
            raise InputError(f"{file}: give a benchmark file, such as support.yaml.")
        written = load_settings(file)
        spec = spec.model_copy(update={name: getattr(written, name) for name in _FROM_FILE})
    elif not overrides.metrics:
        notes = (
            f"The metrics' settings are those stored with run {source.id}. To use a benchmark "
            "file as it is now, rescore with --from FILE (`from_file` in Python).",
        )
    spec = impose_overrides(spec, replace(overrides, model=None, system=None, repeats=None))
    cases = StoredCases(database, source.dataset_id)
    # The rules were checked against the whole dataset, of which a limited run holds only a part.
    (new,) = plan_benchmark(spec.model_copy(update={"gate": GateSpec()}), cases).runs
    target: dict[str, object] = {"target": config.target, "target_version": config.target_version}
    target |= {"repeats": config.repeats, "recorded_repeats": config.recorded_repeats}
    rescored = replace(
        new,
        config=new.config.model_copy(update=target),
        model=source.model,
        prompt_version=source.prompt_version,
        commit=source.commit,
        environment=source.environment,
        rescored_from=source.id,
        limited_from=source.limited_from,
        # The planner saw no target, so its warnings may not hold for answers that had one.
        notes=notes if config.target else (*notes, *new.notes),
    )
    return Plan([with_gate(rescored, spec.gate)], cases)
