"""How many cases, or repeats, a question takes."""

import math
from statistics import NormalDist

from evalq_core.statistics.intervals import Z95
from evalq_core.statistics.paired import ALPHA, POWER, fewest_pairs


def cases_to_settle(delta: float, variance: float, pairs: int, tests: int = 1) -> int:
    """The cases that would show a change of `delta` four times in five, to two digits.

    `variance` is that of the differences of `pairs` cases, which were too few.
    """
    needed = max(math.ceil(_weight(tests) * variance / delta**2), fewest_pairs(tests), pairs + 1)
    step = int(10 ** max(len(str(needed)) - 2, 0))
    return math.ceil(needed / step) * step


def repeats_to_settle(
    delta: float, variance: float, noise: float, pairs: int, repeats: int, tests: int = 1
) -> int | None:
    """The repeats that would do so on the same cases, or None if no number would.

    `noise` is the part of `variance` that comes from chance among a case's `repeats`.
    """
    room = pairs * delta**2 / _weight(tests) - max(variance - noise, 0)
    if room <= 0 or noise <= 0 or pairs < fewest_pairs(tests):
        return None
    return max(math.ceil(repeats * noise / room), repeats + 1)


def fewest_cases_for(max_drop: float) -> int:
    """The cases that rule out a drop of `max_drop` when not one score moves."""
    return math.ceil(Z95**2 * (1 - max_drop) / max_drop)


def usual_cases_for(max_drop: float, variance: float) -> int:
    """The cases that rule it out four times in five, when differences have this variance."""
    return math.ceil(_weight(1) * (variance + max_drop) / max_drop**2)


def _weight(tests: int) -> float:
    return (NormalDist().inv_cdf(POWER) - NormalDist().inv_cdf(ALPHA / tests / 2)) ** 2
