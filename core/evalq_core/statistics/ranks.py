"""Ranks of several systems, with their uncertainty, from a test of each pair."""

from collections.abc import Mapping
from typing import NamedTuple

from evalq_core.statistics.arrays import Floats
from evalq_core.statistics.paired import ALPHA, holm
from evalq_core.statistics.sign_flip import sign_flip_p


class PairTest(NamedTuple):
    """Whether the second of two systems scored higher, and the two-sided p-value."""

    second_leads: bool
    p: float

    @classmethod
    def of(cls, differences: Floats) -> "PairTest":
        return cls(bool(differences.sum() > 0), sign_flip_p(differences))


class Place(NamedTuple):
    rank: tuple[int, int]
    may_be_best: bool


def places(systems: int, tests: Mapping[tuple[int, int], PairTest]) -> list[Place]:
    """Each system's range of ranks, and whether it may be the best.

    The ranges hold all at once, so they are corrected for every pair. The true best can be lost
    only to its own rivals, so that test is one-sided, corrected for those alone, and sharper.
    """
    highest, lowest, may_be_best = [1] * systems, [systems] * systems, [True] * systems
    corrected = holm([test.p for test in tests.values()])
    for (pair, test), p in zip(tests.items(), corrected, strict=True):
        loser, winner = pair if test.second_leads else pair[::-1]
        if p < ALPHA:
            highest[loser] += 1
            lowest[winner] -= 1
        if test.p / 2 < ALPHA / (systems - 1):
            may_be_best[loser] = False
    return [Place((highest[at], lowest[at]), may_be_best[at]) for at in range(systems)]
