"""How to score an earlier run as a later one was scored."""

import shlex

from evalq_core.spec.metric import MetricSpec
from evalq_core.spec.model import ModelSpec
from evalq_core.spec.run_config import RunConfig

_ROLES = ("judge", "embedder", "nli")
# A flag only renames a model, so these stay as the earlier run had them.
_KEPT_SETTINGS = ("temperature", "reasoning_effort", "request")
_KEPT_UNLESS_LOCAL = ("provider", "base_url", "api_key_env")


def rescoring_advice(run_id: str, before: RunConfig, after: RunConfig) -> str:
    metrics, models = _metric_flags(before, after), _model_flags(before, after)
    if metrics is None or models is None:
        return (
            "The flags of `evalq rescore` cannot express the difference, so run the version of "
            f"{run_id} again with the newer metrics and models."
        )
    command = shlex.join(["evalq", "rescore", run_id, *metrics, *models])
    return f"Score them alike with `{command}`, and use the run that it makes in place of {run_id}."


def _metric_flags(before: RunConfig, after: RunConfig) -> list[str] | None:
    had = {metric.name: metric.spec for metric in before.metrics}
    entries = [_entry(had.get(metric.name), metric.spec) for metric in after.metrics]
    if None in entries:
        return None
    if had.keys() >= set(after.metric_names):
        return []
    return [word for entry in filter(None, entries) for word in ("--metric", entry)]


def _entry(old: MetricSpec | None, new: MetricSpec) -> str | None:
    """What `--metric` takes to give `new`."""
    if old is not None:
        return new.name if (old.kind, old.options) == (new.kind, new.options) else None
    is_plain = not new.options and new.sample is None
    return new.kind if is_plain and new.name == new.kind.rpartition(":")[2] else None


def _model_flags(before: RunConfig, after: RunConfig) -> list[str] | None:
    flags = []
    for role in _ROLES:
        old, new = getattr(before, role), getattr(after, role)
        if new is None and _uses(before, old):
            return None
        if not _uses(after, new) or old == new:
            continue
        old = old or ModelSpec(model=new.model)
        # The flag would also replace a metric's own model.
        if not _can_become(old, new) or any(role in m.spec.options for m in after.metrics):
            return None
        flags += [f"--{role}", new.model]
    return flags


def _uses(config: RunConfig, model: ModelSpec | None) -> bool:
    return model is not None and any(model.model in each.models for each in config.metrics)


def _can_become(old: ModelSpec, new: ModelSpec) -> bool:
    kept = _KEPT_SETTINGS + (() if new.is_local else _KEPT_UNLESS_LOCAL)
    context_tokens = old.context_tokens if old.model == new.model else None
    return new.context_tokens == context_tokens and all(
        getattr(old, name) == getattr(new, name) for name in kept
    )
