"""A named set of cases, and its runs."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self, Unpack

from evalq.api.execution import finish
from evalq.api.runs import Runs, ScoringOptions, check_options
from evalq.api.targets import Target, target_entries
from evalq.calibration import plan_for_dataset
from evalq.engine import Engine
from evalq_core.cases.dataset import Dataset, DatasetSource
from evalq_core.errors import InputError
from evalq_core.loading.loader import load_benchmark, spec_from_mapping, trace_query
from evalq_core.loading.overrides import Overrides
from evalq_core.planning.plan import Plan, plan_benchmark
from evalq_core.planning.reading import read_cases
from evalq_core.record import RunRecord
from evalq_core.settings import load_dotenv, load_settings
from evalq_core.spec.target import ModelTarget
from evalq_core.spec.traces import TraceQuery


class RunOptions(ScoringOptions, total=False):
    model: str | None
    system: str | None
    prompt_version: str | None
    target: Target | Sequence[Target] | None
    repeats: int | None
    limit: int | None
    until_decided: bool | None
    commit: str | None
    environment: str | None


class Benchmark(Runs):
    """A named set of cases. Its runs are stored where the command stores them, under its name."""

    def __init__(self, name: str, cases: DatasetSource, **settings: Any) -> None:
        """`settings` are the keys of a benchmark file.

        The cases are read now, but `{"traces": SERVICE}` is read afresh for each run.
        """
        for key in settings.keys() & {"target", "targets"}:
            settings[key] = target_entries(settings[key])
        self._spec = spec_from_mapping({"name": name, **settings})
        self._name = self._spec.name
        self._cases: Dataset | TraceQuery
        if isinstance(cases, Mapping) and isinstance(cases.get("traces"), str):
            self._cases = trace_query(cases)
        else:
            self._cases = read_cases(cases, self._spec.encoding, self._spec.columns)

    @property
    def _dataset(self) -> Dataset:
        if isinstance(self._cases, Dataset):
            return self._cases
        return read_cases(self._cases, columns=self._spec.columns)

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
        cases: Any = dataset.model_dump() if isinstance(dataset, TraceQuery) else dataset
        benchmark = cls(spec.name, cases, encoding=encoding or spec.encoding, columns=columns)
        benchmark._spec = spec
        return benchmark

    def __repr__(self) -> str:
        if isinstance(self._cases, TraceQuery):
            return f"<Benchmark {self.name!r}, traces: {self._cases.traces!r}>"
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

    def _plan_for_labels(self, scoring: Overrides, random_labels: bool) -> list[Plan]:
        return plan_for_dataset(self._spec, self._dataset, [scoring], random_labels)

    def _plan(self, options: RunOptions) -> Plan:
        check_options(options, RunOptions.__optional_keys__)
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
