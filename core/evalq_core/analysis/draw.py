"""The random order in which a run takes its cases when it may stop early."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from evalq_core.spec.gate import GateSpec
from evalq_core.statistics.arrays import Flags, Indices


@dataclass(frozen=True, slots=True)
class Draw:
    """Some or all of a run's `cases`, as `positions` in the order taken.

    The first `named` are those that must pass, which are no random sample.
    """

    cases: int
    positions: Indices
    named: int

    @classmethod
    def of(cls, ids: Sequence[str], rules: GateSpec, seed: int) -> Self:
        must_pass = {case_id for rule in rules.metrics.values() for case_id in rule.must_pass}
        # Of Python's methods, only `random` is promised to give the same numbers in every version.
        lots = random.Random(seed)
        keys = np.array([lots.random() - (case_id in must_pass) for case_id in ids])
        return cls(len(ids), np.argsort(keys, kind="stable"), int((keys < 0).sum()))

    def first(self, count: int) -> "Draw":
        return Draw(self.cases, self.positions[:count], min(self.named, count))

    @property
    def reached(self) -> Flags:
        flags = np.zeros(self.cases, dtype=np.bool_)
        flags[self.positions] = True
        return flags

    def at_random(self, positions: Indices) -> Indices:
        """The indices of those `positions` that were drawn at random, in the order drawn."""
        index = np.full(self.cases, -1, dtype=np.intp)
        index[positions] = np.arange(positions.size)
        drawn = index[self.positions[self.named :]]
        return drawn[drawn >= 0]
