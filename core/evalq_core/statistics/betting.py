"""Tests that may be looked at after every case, by betting (Waudby-Smith and Ramdas, 2024).

A bettor who starts with 1 and plays a game that is at best fair ever reaches a wealth of W with a
chance of at most 1/W. That holds for any independent bounded values, wherever the play stops.
"""

import numpy as np

from evalq_core.statistics.arrays import Floats

# The wealth that settles one test, and so adds at most one point to its error rate.
DECISIVE = 100.0
# The wealth is the mean of several bettors', who each stake this share of theirs on every case.
_STAKES = 0.8 / 2.0 ** np.arange(6)
_MOST_LOG_WEALTH = 600.0
_LEAST_ROOM = 1e-9


def wealth(returns: Floats) -> Floats:
    """The wealth after each return, along the last axis. No return may be below -1."""
    total = np.zeros(returns.shape)
    for stake in _STAKES:
        logs = np.log1p(stake * returns).cumsum(axis=-1)
        total += np.exp(np.minimum(logs, _MOST_LOG_WEALTH))
    return total / _STAKES.size


def wealth_above(values: Floats, mark: float, lowest: float) -> Floats:
    """The wealth from betting that values of at least `lowest` have a mean above `mark`."""
    return wealth((values - mark) / max(mark - lowest, _LEAST_ROOM))


def evidence_above(values: Floats, mark: float, lowest: float) -> float:
    """The most that `wealth_above` ever came to."""
    return float(wealth_above(values, mark, lowest).max(initial=1.0))


def anytime_p(changes: Floats) -> float:
    """A two-sided p-value for a mean change of 0, which holds wherever the changes were cut off."""
    return min(2 / max(evidence_above(side, 0, -1) for side in (changes, -changes)), 1.0)
