"""Stores benchmarks by name, and queues their runs for a request, a deploy or a schedule."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from evalq_core.cases.dataset import Dataset
from evalq_core.errors import InputError
from evalq_core.spec.benchmark import BenchmarkSpec
from evalq_core.spec.run_config import RunConfig
from evalq_core.spec.target import UrlTarget
from evalq_core.store.baselines import baseline_for
from evalq_core.store.control import pause_run
from evalq_core.store.creation import NewRun, create_run
from evalq_core.store.database import Database
from evalq_core.store.datasets import StoredCases, freeze_dataset
from evalq_core.store.schema.tables import Run, StoredBenchmark, StoredDataset
from evalq_core.store.service.benchmarks import get_benchmark, spec_of, store_benchmark
from evalq_core.store.service.outbox import watch_run
from evalq_core.store.service.verdicts import note_baseline
from evalq_scheduler.planning import plan_benchmark, require_portable_code


def add_benchmark(database: Database, spec: BenchmarkSpec, dataset: Dataset) -> StoredBenchmark:
    """Validates as a run would, then stores the spec and the cases in place of any earlier ones."""
    if "/" in spec.name or not spec.name.isprintable() or not spec.name.strip(". "):
        raise InputError(
            f"name: {spec.name!r} cannot be part of an address. Choose one without a slash."
        )
    urls = sum(isinstance(target, UrlTarget) for target in spec.targets)
    for name, environment in spec.environments.items():
        if environment.url is not None and urls != 1:
            raise InputError(
                f"environments.{name}.url takes the place of a target's `url`, so the benchmark "
                f"needs exactly one `url` target. It has {urls}."
            )
    if spec.targets:
        dataset.require_target_ready()
    else:
        dataset.require_recorded()
    for run in plan_benchmark(spec, dataset).runs:
        require_portable_code(run.config)
    return store_benchmark(database, spec, freeze_dataset(database, dataset).id)


def listed_environment(spec: BenchmarkSpec, name: str) -> str | None:
    """The benchmark's own spelling of it, or None if the benchmark lists only others."""
    if not spec.environments:
        return name
    return next((own for own in spec.environments if own.casefold() == name.casefold()), None)


@dataclass(frozen=True, slots=True)
class Trigger:
    """However often it is launched, and by however many servers, it gives one group of runs."""

    kind: str
    group_id: str
    benchmark: str
    commit: str | None = None
    environment: str | None = None


class Launcher:
    """Stores runs and never touches the broker: a worker's sweeper sends their tasks.

    `check` raises InputError for a run that could not get far, which is then stored as paused.
    """

    def __init__(
        self, database: Database, owner: str | None, check: Callable[[RunConfig], None]
    ) -> None:
        self._database = database
        self._owner = owner
        self._check = check

    def launch(self, trigger: Trigger) -> list[Run]:
        """One run for each of the benchmark's targets."""
        stored = get_benchmark(self._database, trigger.benchmark)
        cases = StoredCases(self._database, stored.dataset_id)
        plan = plan_benchmark(aimed_at(spec_of(stored), trigger.environment), cases)
        return [
            self._store(
                replace(
                    new,
                    commit=trigger.commit,
                    environment=trigger.environment,
                    group_id=trigger.group_id,
                    trigger_key=f"{trigger.kind}:{trigger.group_id}:{position}",
                ),
                cases.dataset,
            )
            for position, new in enumerate(plan.runs)
        ]

    def obstacle(self, config: RunConfig) -> str | None:
        try:
            self._check(config)
        except InputError as error:
            return str(error)
        return None

    def _store(self, new: NewRun, dataset: StoredDataset) -> Run:
        obstacle = self.obstacle(new.config)
        run, created = create_run(self._database, new, dataset, self._owner)
        if created and obstacle:
            run = pause_run(self._database, run.id, obstacle)
        if created and (baseline := baseline_for(self._database, run)):
            note_baseline(self._database, run.id, baseline.id)
        watch_run(self._database, run.id)
        return run


def aimed_at(spec: BenchmarkSpec, environment: str | None) -> BenchmarkSpec:
    listed = spec.environments.get(listed_environment(spec, environment or "") or "")
    if listed is None or listed.url is None:
        return spec
    targets = [
        target.model_copy(update={"url": listed.url}) if isinstance(target, UrlTarget) else target
        for target in spec.targets
    ]
    return spec.model_copy(update={"targets": targets})
