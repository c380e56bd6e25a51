"""The difference between two runs' scores on the same cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from evalq_core.statistics.arrays import Floats
from evalq_core.statistics.intervals import Z95, margin_towards_bound
from evalq_core.statistics.sign_flip import sign_flip_p

ALPHA = 0.05
POWER = 0.8
# A local model's score for one text varies by about 1e-6 with the batch that it was part of.
NOISE = 1e-5
# Moves smaller than this on average, however consistent, are easily undone by a rare large one.
MATERIAL_MOVE = 0.02


@dataclass(frozen=True, slots=True)
class PairedDifference:
    """A mean paired difference.

    `ci95` leaves out 0 when the two-sided `p` does, unless the moves are trivially small.
    `unadjusted_ci95` does not, and is the one that says how large a change can be ruled out.
    """

    pairs: int
    delta: float
    ci95: tuple[float, float]
    unadjusted_ci95: tuple[float, float]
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
    is_material = np.abs(change).sum() >= (MATERIAL_MOVE - NOISE) * np.count_nonzero(change)
    ci95 = _agreeing(low, high, delta, p, bool(is_material))
    return PairedDifference(pairs, delta, ci95, (low, high), p, spread)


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


def _agreeing(
    low: float, high: float, delta: float, p: float, is_material: bool
) -> tuple[float, float]:
    """The test settles the sign, and the interval follows it.

    The margins allow for rare large moves that the sample missed, so they can reach past 0 even
    when every case fell. If the change is material, that end then stops just short of 0, at a
    tenth of the limit that `p` implies.
    """
    if p >= ALPHA or delta == 0:
        return min(low, 0.0), max(high, 0.0)
    if not is_material:
        return low, high
    limit = delta * (1 - Z95 / _z_of(p)) / 10
    return (low, min(high, limit)) if delta < 0 else (max(low, limit), high)


def _z_of(p: float) -> float:
    return -NormalDist().inv_cdf(p / 2)
