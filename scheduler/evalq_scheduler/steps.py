"""The workers' way to a run's target and metrics."""

from evalq_core.planning.steps import load_metric, load_target

__all__ = ["load_metric", "load_target"]
