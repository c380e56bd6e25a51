"""A named set of cases, and its runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, cast

from evalq.api.execution import existing_database, finish, printed_record
from evalq.api.printed import (
    PrintedCalibration,
    PrintedComparison,
    PrintedGate,
    PrintedGroupGate,
    PrintedRanking,
)
from evalq.api.targets import Target, target_entries
from evalq.calibration import plan_for_dataset, plan_for_run, start_calibration
from evalq.engine import Engine
from evalq.reports.json_lines import line_of
from evalq.workspace import has_database
from evalq_core.analysis.calibration.agreement import calibrate_run
from evalq_core.analysis.calibration.result import Calibration
from evalq_core.analysis.comparison import compare_runs
from evalq_core.analysis.comparison_result import Comparison
from evalq_core.analysis.gate.group import gate_group, noting_ungated
from evalq_core.analysis.gate.result import GateResult
from evalq_core.analysis.gate.verdict import gate_run
from evalq_core.analysis.preference import Preference
from evalq_core.analysis.ranking import Ranking, rank_runs, runs_to_rank
from evalq_core.cases.dataset import DatasetSource, read_dataset
from evalq_core.errors import InputError, NotFound
from evalq_core.loading.loader import load_benchmark, spec_from_mapping
from evalq_core.loading.overrides import Overrides, apply_overrides
from evalq_core.loading.problems import unknown_key
from evalq_core.planning.plan import Plan, plan_benchmark
from evalq_core.planning.preference import plan_preference
from evalq_core.planning.rescoring import plan_rescore
from evalq_core.record import RunRecord
from evalq_core.settings import load_dotenv, load_settings
from evalq_core.spec.benchmark import BenchmarkSpec
from evalq_core.spec.target import ModelTarget
from evalq_core.store.baselines import baseline_for, pin_baseline
from evalq_core.store.database import Database
from evalq_core.store.queries.results import case_results
from evalq_core.store.runs import Run, find_run, list_runs

# A record, or what the command line takes: an id, a prefix of one, a label, `latest` or `latest~1`.
RunName = RunRecord | str


class ScoringOptions(TypedDict, total=False):
    metrics: Sequence[str | Mapping[str, Any] | Callable[..., Any]] | None
    judge: str | Mapping[str, Any] | None
    embedder: str | Mapping[str, Any] | None
    nli: str | Mapping[str, Any] | None
    slices: Sequence[str] | None
    concurrency: int | None
    max_cost: float | None
    cache: bool | None


class RunOptions(ScoringOptions, total=False):
    model: str | None
    system: str | None
    prompt_version: str | None
    target: Target | Sequence[Target] | None
    repeats: int | None
    limit: int | None
    commit: str | None
    environment: str | None


class Benchmark:
    """A named set of cases. Its runs are stored where the command stores them, under its name."""

    def __init__(self, name: str, cases: DatasetSource, **settings: Any) -> None:
        """The cases are read now. `settings` are the keys of a benchmark file."""
        for key in settings.keys() & {"target", "targets"}:
            settings[key] = target_entries(settings[key])
        self._spec = spec_from_mapping({"name": name, **settings})
        self._dataset = read_dataset(cases, self._spec.encoding, self._spec.columns)

    @classmethod
    def from_file(
        cls,
        path: str | PathLike[str],
        *,
        encoding: str | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> Self:
        """Reads a benchmark file, or a dataset whose stem is then the name."""
        spec, dataset = load_benchmark(Path(path))
        columns = {**spec.columns, **(columns or {})}
        benchmark = cls(spec.name, dataset, encoding=encoding or spec.encoding, columns=columns)
        benchmark._spec = spec
        return benchmark

    @property
    def name(self) -> str:
        return self._spec.name

    def __repr__(self) -> str:
        return f"<Benchmark {self.name!r}, cases: {len(self._dataset)}>"

    def run(self, **options: Unpack[RunOptions]) -> RunRecord:
        """Runs to the end. With no model or target, it scores the recorded outputs."""
        plan = self._plan(options)
        if len(plan.runs) > 1:
            raise InputError(
                f"{self.name} has {len(plan.runs)} targets. Call `run_all()`, or pick one with "
                "`model` and `prompt_version`."
            )
        with Engine(load_settings()) as engine:
            return finish(engine, engine.start(plan))[0]

    def run_all(self, **options: Unpack[RunOptions]) -> list[RunRecord]:
        """Runs every target at once, and returns a record for each."""
        plan = self._plan(options)
        with Engine(load_settings()) as engine:
            return finish(engine, engine.start(plan))

    def resume(
        self,
        run: RunName = "latest",
        *,
        max_cost: float | None = None,
        concurrency: int | None = None,
        retry_errors: bool = False,
    ) -> RunRecord:
        limits = apply_overrides(
            BenchmarkSpec(name=self.name), Overrides(max_cost=max_cost, concurrency=concurrency)
        )
        with existing_database() as database, Engine(load_settings()) as engine:
            resumed = engine.resume(
                self._find(database, run),
                max_cost=limits.max_cost,
                concurrency=limits.concurrency,
                retry_errors=retry_errors,
            )
            return finish(engine, [resumed])[0]

    def rescore(
        self,
        run: RunName = "latest",
        *,
        from_file: str | PathLike[str] | None = None,
        **options: Unpack[ScoringOptions],
    ) -> RunRecord:
        """A new run that scores the same answers again, with stored metrics or `from_file`'s."""
        _check_options(options, ScoringOptions.__optional_keys__)
        with existing_database() as database, Engine(load_settings()) as engine:
            file = None if from_file is None else Path(from_file)
            plan = plan_rescore(database, self._find(database, run), Overrides(**options), file)
            return finish(engine, engine.start(plan))[0]

    def runs(self) -> list[RunRecord]:
        """The benchmark's runs, newest first."""
        if not has_database(load_settings()):
            return []
        with existing_database() as database:
            runs = list_runs(database, benchmark=self.name)
            return [printed_record(database, run) for run in runs]

    def results(self, run: RunName = "latest") -> Iterator[dict[str, Any]]:
        """Each case and repeat, as in `evalq export --format jsonl`. They are read as needed."""
        with existing_database() as database:
            yield from map(
                line_of, case_results(database, self._find(database, run), transcripts=True)
            )

    def compare(self, *runs: RunName) -> Comparison:
        """Compares runs with the first. With none named: every stored run, with the oldest."""
        with existing_database() as database:
            chosen = [self._find(database, run) for run in runs]
            chosen = chosen or list_runs(database, benchmark=self.name)[::-1]
            if not chosen:
                raise NotFound(f"{self.name} has no runs yet. Start one with `run()`.")
            return PrintedComparison(**dict(compare_runs(database, chosen)))

    def rank(self, *runs: RunName, metric: str | None = None) -> Ranking:
        """Ranks runs. One stands for its group, and none for the newest run of each label."""
        with existing_database() as database:
            chosen = runs_to_rank(database, [self._find(database, run) for run in runs], self.name)
            return PrintedRanking(**dict(rank_runs(database, chosen, metric)))

    def prefer(
        self,
        before: RunName = "latest~1",
        after: RunName = "latest",
        *,
        criteria: str | None = None,
        judge: str | Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        max_cost: float | None = None,
        cache: bool | None = None,
    ) -> Preference:
        """Has a judge choose between two runs' answers, in both orders. It counts for `after`."""
        overrides = Overrides(judge=judge, concurrency=concurrency, max_cost=max_cost, cache=cache)
        with existing_database() as database, Engine(load_settings()) as engine:
            runs = self._find(database, before), self._find(database, after)
            plan = plan_preference(database, *runs, overrides, criteria)
            return cast(Preference, finish(engine, engine.start(plan))[0])

    def calibrate(
        self,
        run: RunName | None = None,
        *,
        metric: str,
        random_labels: bool = False,
        judge: str | Mapping[str, Any] | None = None,
        embedder: str | Mapping[str, Any] | None = None,
        nli: str | Mapping[str, Any] | None = None,
        max_cost: float | None = None,
    ) -> Calibration:
        """Measures how well a metric agrees with people's labels of a run's answers.

        With no run, it scores the recorded outputs, and holds them against the `label` column.
        """
        load_dotenv()
        scoring = Overrides(
            metrics=[metric], judge=judge, embedder=embedder, nli=nli, max_cost=max_cost
        )
        if run is None:
            plans = plan_for_dataset(self._spec, self._dataset, [scoring], random_labels)
        else:
            with existing_database() as database:
                found = self._find(database, run)
        with Engine(load_settings()) as engine:
            if run is not None:
                plans = plan_for_run(engine.database, found, metric, [scoring], random_labels)
            if plans:
                found = find_run(
                    engine.database, finish(engine, start_calibration(engine, plans))[0].id
                )
                metric = found.config.metrics[0].name
            result = calibrate_run(engine.database, found, metric, random_labels=random_labels)
        return PrintedCalibration(**dict(result))

    def pin_baseline(self, run: RunName = "latest", environment: str | None = None) -> None:
        with existing_database() as database:
            pin_baseline(database, self._find(database, run), environment)

    def gate(
        self, run: RunName = "latest", baseline: RunName | None = None, *, group: bool = False
    ) -> GateResult:
        """Gates a run against `baseline`, or else the pinned one. Only a pass is true.

        With `group`, the worst of the runs that were started with it.
        """
        with existing_database() as database:
            found = self._find(database, run)
            against = (
                baseline_for(database, found)
                if baseline is None
                else self._find(database, baseline)
            )
            if group:
                return PrintedGroupGate(**dict(gate_group(database, found, against)))
            return PrintedGate(**dict(noting_ungated(database, gate_run(database, found, against))))

    def _find(self, database: Database, run: RunName) -> Run:
        return find_run(database, run if isinstance(run, str) else run.id, self.name)

    def _plan(self, options: RunOptions) -> Plan:
        _check_options(options, RunOptions.__optional_keys__)
        load_dotenv()
        given: dict[str, Any] = dict(options)
        spec = self._spec
        if (target := given.pop("target", None)) is not None:
            entries = {"name": self.name, "target": target_entries(target)}
            targets = spec_from_mapping(entries).targets
            if given.get("model") and not all(isinstance(t, ModelTarget) for t in targets):
                raise InputError("Give `model` or a `target` of your own, not both.")
            spec = spec.model_copy(update={"targets": targets})
        selection = {name: given.pop(name, None) for name in ("limit", "commit", "environment")}
        return plan_benchmark(spec, self._dataset, Overrides(**given), **selection)


def _check_options(options: Mapping[str, object], known: frozenset[str]) -> None:
    for name in options.keys() - known:
        raise InputError(unknown_key(name, sorted(known)))
