"""A benchmark from its file, from a bare dataset, or from Python values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evalq_core.errors import InputError
from evalq_core.loading.overrides import NO_OVERRIDES, Overrides, apply_overrides
from evalq_core.loading.problems import Origin, explain, unknown_key
from evalq_core.loading.shapes import Shape
from evalq_core.loading.target_entries import LOADER_KEYS, listed, path_at, read_targets
from evalq_core.loading.yaml_file import read_yaml
from evalq_core.metrics.registry import parse_metric
from evalq_core.spec.base import Spec
from evalq_core.spec.benchmark import NO_METRIC, BenchmarkSpec
from evalq_core.spec.metric import MetricSpec
from evalq_core.spec.target import TargetSpec
from evalq_core.spec.traces import TraceQuery

BENCHMARK_SUFFIXES = (".yaml", ".yml")
# Fields of the spec that evalq works out, and that a benchmark file cannot set.
_DERIVED = ("code_root", "readings", "traffic", "unscored")


class _Traffic(Spec):
    dataset: TraceQuery


def load_benchmark(
    path: Path, overrides: Overrides = NO_OVERRIDES
) -> tuple[BenchmarkSpec, Path | list[Path] | TraceQuery]:
    """Reads a benchmark, and finds its dataset's files or traces, which are not read yet."""
    if path.suffix.lower() not in BENCHMARK_SUFFIXES:
        if not _exists(path):
            raise InputError(f"{path}: there is no such file. Give a benchmark file or a dataset.")
        name = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
        return _spec({"name": name}, overrides, path.parent, Origin(str(path))), path
    document, origin = read_yaml(path)
    if _holds_cases(document):
        return _spec({"name": path.stem}, overrides, path.parent, Origin(str(path))), path
    spec, dataset = _spec_in(document, path, overrides, origin), document.get("dataset")
    if dataset in (None, []):
        raise origin.error((), "`dataset` is missing. Add a line such as `dataset: cases.jsonl`.")
    if isinstance(dataset, Mapping):
        if spec.columns:
            raise origin.error(("columns",), "received traces have no columns to map. Remove this.")
        query = trace_query(dataset, origin)
        return spec.model_copy(update={"traffic": query}), query
    files = []
    for place, entry in listed(dataset, ("dataset",)):
        file = path_at(entry, ("dataset",), path.parent, origin)
        if not _exists(file):
            problem = f"there is no file {file}. Paths are relative to the benchmark file."
            raise origin.error(place, problem)
        files.append(file)
    return spec, files if len(files) > 1 else files[0]


def load_settings(path: Path) -> BenchmarkSpec:
    """Reads a benchmark file for a run that has its cases, so the file needs no `dataset`."""
    document, origin = read_yaml(path)
    return _spec_in(document, path, NO_OVERRIDES, origin)


def spec_from_mapping(
    mapping: Mapping[str, Any], overrides: Overrides = NO_OVERRIDES, base: Path = Path()
) -> BenchmarkSpec:
    """Reads a benchmark file's keys, without `dataset`. `base` stands for the file's folder."""
    if "dataset" in mapping:
        raise InputError("`dataset` is not a setting here. Give the cases themselves, or a path.")
    return _spec(_given(mapping), overrides, base, Origin())


def trace_query(settings: Mapping[str, Any], origin: Origin | None = None) -> TraceQuery:
    """Reads a `dataset` that names received traces."""
    shape = Shape.of(_Traffic)
    try:
        return _Traffic.model_validate(shape.settle({"dataset": settings})).dataset
    except ValidationError as error:
        raise explain(error, shape, origin or Origin()) from None


def _holds_cases(document: Any) -> bool:
    """Whether a YAML file is a list of cases, or promptfoo's configuration with one."""
    if isinstance(document, dict) and document.keys().isdisjoint(("dataset", "metrics", "target")):
        document = document.get("tests")
    return isinstance(document, list) and any(isinstance(row, dict) for row in document)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError as error:
        raise InputError(f"{str(path)[:200]}: cannot be read ({error.strerror}).") from None


def top_keys() -> list[str]:
    settings = [key for key in Shape.of(BenchmarkSpec).keys if key not in _DERIVED]
    return [*settings, "dataset", "target"]


def _given(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A known key with nothing after it, as when its lines are commented out, is not set."""
    known = top_keys()
    return {key: value for key, value in mapping.items() if value is not None or key not in known}


def _spec_in(document: Any, path: Path, overrides: Overrides, origin: Origin) -> BenchmarkSpec:
    if not isinstance(document, dict):
        raise origin.error((), "a benchmark file holds settings, such as `dataset: cases.jsonl`.")
    settings = {"name": path.stem} | _given(document)
    settings.pop("dataset", None)
    return _spec(settings, overrides, path.parent, origin)


def _spec(
    settings: dict[str, Any], overrides: Overrides, base: Path, origin: Origin
) -> BenchmarkSpec:
    _check_keys(settings, origin)
    key = "target" if "target" in settings else "targets"
    targets = read_targets(settings.pop(key, []), (key,), base, origin)
    settings["unscored"] = settings.get("metrics") in ([], (), NO_METRIC, [NO_METRIC])
    entries = settings.pop("metrics", [])
    metrics = [] if settings["unscored"] else _metrics(entries, origin)
    if "slices" in settings:
        settings["slices"] = [item for _, item in listed(settings["slices"], ())]
    shape = Shape.of(BenchmarkSpec)
    read = {"targets": targets, "metrics": metrics, "code_root": str(base.resolve())}
    try:
        spec = BenchmarkSpec.model_validate(shape.settle(settings) | read)
    except ValidationError as error:
        raise explain(error, shape, origin) from None
    return apply_overrides(spec, overrides)


def _check_keys(settings: Mapping[str, Any], origin: Origin) -> None:
    known = top_keys()
    for key in settings:
        if key in known:
            continue
        if key in (*Shape.of(TargetSpec).keys, *LOADER_KEYS):
            raise origin.error((key,), f"`{key}` is not a known key here. Put it under `target`.")
        raise origin.error((key,), unknown_key(key, known))
    if "target" in settings and "targets" in settings:
        raise origin.error(("targets",), "give `target` or `targets`, not both.")


def _metrics(entries: Any, origin: Origin) -> list[MetricSpec]:
    metrics: dict[str, MetricSpec] = {}
    for place, entry in listed(entries, ("metrics",)):
        try:
            metric = parse_metric(Shape.of().settle(entry))
        except InputError as error:
            raise origin.error(place, str(error)) from None
        if metric.name in metrics:
            raise origin.error(place, f"two metrics are named {metric.name!r}. Rename one.")
        metrics[metric.name] = metric
    return list(metrics.values())
