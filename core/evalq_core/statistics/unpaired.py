"""The difference between two runs' scores on different cases."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from evalq_core.statistics.arrays import Floats
from evalq_core.statistics.intervals import Z95, margin_towards_bound
from evalq_core.statistics.paired import ALPHA, NOISE, POWER

_LARGEST_Z = 37.0
_HALVINGS = 40


@dataclass(frozen=True, slots=True)
class UnpairedDifference:
    """A difference of two means. The two-sided `p` is under 0.05 just when `ci95` leaves out 0."""

    delta: float
    ci95: tuple[float, float]
    p: float

    def detectable_drop(self, tests: int = 1) -> float:
        """About the smallest drop that would be found four times in five, among `tests` tests."""
        z = NormalDist().inv_cdf(POWER) - NormalDist().inv_cdf(ALPHA / tests / 2)
        return min((self.ci95[1] - self.ci95[0]) / 2 * z / Z95, 1.0)


def unpaired_difference(before: Floats, after: Floats) -> UnpairedDifference:
    """Newcombe's interval, from each mean's own, for scores from 0 to 1. Neither may be empty.

    Welch's t would trust the variance of a small sample that has missed the rare low scores.
    """
    old, new = (_Sample(s.size, float(s.mean()), float(s.var())) for s in (before, after))
    delta = new.mean - old.mean
    ci95 = max(delta - _margin(new, old, Z95), -1.0), min(delta + _margin(old, new, Z95), 1.0)
    if abs(delta) < NOISE:
        return UnpairedDifference(0.0, ci95, 1.0)
    higher, lower = (new, old) if delta > 0 else (old, new)
    z, too_wide = 0.0, _LARGEST_Z
    for _ in range(_HALVINGS):
        middle = (z + too_wide) / 2
        z, too_wide = (
            (middle, too_wide) if _margin(higher, lower, middle) < abs(delta) else (z, middle)
        )
    return UnpairedDifference(delta, ci95, math.erfc(z / math.sqrt(2)))


@dataclass(frozen=True, slots=True)
class _Sample:
    size: int
    mean: float
    spread: float


def _margin(first: _Sample, second: _Sample, z: float) -> float:
    """How far the first mean less the second may truly lie below what the samples show."""
    # A continuity correction. Without it, binary scores raise up to 6% of false alarms.
    half_step = 0.5 / min(first.size, second.size)
    return half_step + math.hypot(
        margin_towards_bound(first.size, first.mean, first.spread, z),
        margin_towards_bound(second.size, 1 - second.mean, second.spread, z),
    )
