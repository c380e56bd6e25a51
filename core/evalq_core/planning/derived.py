"""Plans a run of one metric over cases that evalq made itself."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from evalq_core.cases.case import Case
from evalq_core.cases.dataset import dataset_of
from evalq_core.loading.overrides import Overrides, apply_overrides
from evalq_core.metrics.registry import freeze_metric
from evalq_core.planning.checks import require_prices
from evalq_core.planning.plan import Plan
from evalq_core.providers.judge import Judge
from evalq_core.spec.benchmark import BenchmarkSpec, RunSettings
from evalq_core.spec.derived import group_for, kind_for
from evalq_core.spec.metric import MetricSpec
from evalq_core.spec.run_config import RunConfig
from evalq_core.store.creation import NewRun


def plan_derived(
    purpose: str,
    ids: Iterable[str],
    spec: BenchmarkSpec,
    overrides: Overrides,
    options: dict[str, Any],
    cases: Iterable[Case],
) -> Plan:
    """The run is stored under a name of its own, so that it is in no benchmark's history."""
    spec = apply_overrides(spec, overrides)
    Judge(spec.judge)  # Refuses a model that cannot write.
    metric = MetricSpec(name=purpose, kind=kind_for(purpose), options=options)
    settings = {name: getattr(spec, name) for name in RunSettings.model_fields}
    config = RunConfig(**settings, metrics=[freeze_metric(metric, spec)])
    if spec.max_cost is not None:
        require_prices(config)
    new = NewRun(
        benchmark=f"{spec.name[:180]}-{purpose}",
        config=config,
        concurrency=spec.concurrency,
        max_cost=spec.max_cost,
        group_id=group_for(purpose, *ids),
    )
    return Plan([new], dataset_of(cases))


def described(plan: Plan, label: str, notes: Iterable[str]) -> Plan:
    return replace(plan, runs=[replace(plan.runs[0], model=label, notes=tuple(notes))])
