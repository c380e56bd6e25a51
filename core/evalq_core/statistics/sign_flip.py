"""The paired permutation test, computed rather than sampled, so that it needs no seed."""

import math
from functools import cache

import numpy as np

from evalq_core.statistics.arrays import Floats

# The largest differences make the null distribution lumpy, so their part of it is counted exactly.
# What lies beyond this many is close enough to normal.
_COUNTED = 64
# Counted sizes are rounded to this many steps. Its many divisors keep ties such as 1/15 + 2/15.
_STEPS = 720


def sign_flip_p(differences: Floats) -> float:
    """The two-sided p-value: how often coin-toss signs would give a total this far from 0."""
    moved = np.sort(differences[differences != 0])
    if not moved.size:
        return 1.0
    sizes = np.abs(moved)
    cutoff = np.sort(sizes)[-_COUNTED - 1] if moved.size > _COUNTED else 0.0
    counted = sizes > cutoff
    steps = moved / sizes.max() * _STEPS
    weights = np.maximum(np.rint(np.abs(steps[counted])), 1)
    rest = steps[~counted]
    observed = abs(np.copysign(weights, moved[counted]).sum() + rest.sum())

    totals, chances = _signed_totals([int(weight) for weight in weights])
    if rest.size:
        continuity = np.abs(rest).min()
        reached = _normal_tail((observed - continuity - totals) / math.sqrt(rest @ rest))
    else:
        reached = (totals >= observed).astype(np.float64)
    return min(2 * float((chances * reached).sum()), 1.0)


def _signed_totals(weights: list[int]) -> tuple[Floats, Floats]:
    """Every total that the weights can reach with random signs, and its chance."""
    chances = np.zeros(sum(weights) + 1)
    chances[0] = 0.5 ** len(weights)
    reach = 1
    for weight in sorted(weights):
        chances[weight : weight + reach] += chances[:reach].copy()
        reach += weight
    positive_parts = np.flatnonzero(chances)
    return 2.0 * positive_parts - sum(weights), chances[positive_parts]


def _normal_tail(z: Floats) -> Floats:
    """numpy has no erfc. The table ends near the smallest float, so a p-value is never 0."""
    grid, log_tail = _log_tail_table()
    tail: Floats = np.exp(np.interp(z, grid, log_tail))
    return tail


@cache
def _log_tail_table() -> tuple[Floats, Floats]:
    grid = np.linspace(-9.0, 37.0, 4601)
    return grid, np.log([math.erfc(z / math.sqrt(2)) / 2 for z in grid])
