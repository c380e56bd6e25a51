"""The difference between two runs' scores on the same cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from evalq_core.statistics.arrays import Floats
from evalq_core.statistics.intervals import ALPHA as ALPHA
from evalq_core.statistics.intervals import margin_towards_bound
from evalq_core.statistics.sign_flip import sign_flip_p

POWER = 0.8
# A local model's score for one text varies by about 1e-6 with the batch that it was part of.
NOISE = 1e-5


@dataclass(frozen=True, slots=True)
class PairedDifference:
    """A mean paired difference.

    `ci95` allows for rare large moves that the sample missed, and the two-sided `p` does not. So
    the interval can hold 0 when `p` is significant.
    """

    pairs: int
    delta: float
    ci95: tuple[float, float]
    p: float
    spread: float

    def detectable_drop(self, tests: int = 1) -> float:
        """The smallest drop that would be found four times in five, as one of `tests` tests.

        It is taken to be of the kind hardest to see, a few cases falling from 1 to 0, on top of
        the noise between these two runs.
        """
        z = _z_of(ALPHA / tests) + NormalDist().inv_cdf(POWER)
        weight = z**2 / self.pairs
        return min((weight + math.sqrt(weight**2 + 4 * weight * self.spread)) / 2, 1.0)


def differences(before: Floats, after: Floats) -> Floats:
    """Each case's change, with floating-point noise counted as none."""
    change = after - before
    return np.where(np.abs(change) < NOISE, 0.0, change)


def paired_difference(before: Floats, after: Floats) -> PairedDifference:
    """Tests the difference between paired scores from 0 to 1. It needs at least one pair."""
    # Sorted, so that not even the last digit of a sum depends on the order of the cases.
    change = np.sort(differences(before, after))
    pairs, delta, spread = change.size, float(change.mean()), float(change.var())
    p = sign_flip_p(change)
    low = max(delta - margin_towards_bound(pairs, 1 + delta, spread), -1.0)
    high = min(delta + margin_towards_bound(pairs, 1 - delta, spread), 1.0)
    return PairedDifference(pairs, delta, (low, high), p, spread)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: each result may be compared with ALPHA as if it were the only test."""
    corrected = [1.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, p_values[index] * (len(p_values) - rank))
        corrected[index] = min(highest, 1.0)
    return corrected


def fewest_pairs(tests: int) -> int:
    """The fewest pairs with which a fall in every case is significant among this many tests."""
    return math.floor(math.log2(2 * tests / ALPHA)) + 1


def _z_of(p: float) -> float:
    return -NormalDist().inv_cdf(p / 2)
