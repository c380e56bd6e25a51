"""Free metrics that have been corrected since a run was made.

Scoring stored answers again with one costs nothing, so an upgrade need not part a run from its
baseline, nor strand a paused one.
"""

from evalq_core.errors import InputError
from evalq_core.metrics.registry import BUILT_IN, freeze_metric
from evalq_core.spec.run_config import FrozenMetric, RunConfig


def is_free(metric: FrozenMetric) -> bool:
    return metric.spec.kind in BUILT_IN and metric.queue == "compute" and not metric.models


def current_form(metric: FrozenMetric, config: RunConfig) -> FrozenMetric:
    """A free built-in metric at today's version. Any other stays as it is."""
    if not is_free(metric):
        return metric
    try:
        current = freeze_metric(metric.spec, config)
    except InputError:  # Options of a later release.
        return metric
    return metric if current.version == metric.version else current


def upgraded(config: RunConfig) -> RunConfig:
    return config.model_copy(update={"metrics": [current_form(m, config) for m in config.metrics]})
