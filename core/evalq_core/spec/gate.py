"""The rules of a gate."""

from evalq_core.spec.base import Spec


class GateSpec(Spec):
    """With no rules, a gate fails on a significant drop in any metric."""
