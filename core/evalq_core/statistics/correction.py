"""The mean that people would give, from a judge's scores and a random sample of labels.

This is prediction-powered inference (PPI++), made safe for a few dozen labels.
"""

from typing import TYPE_CHECKING, NamedTuple

from evalq_core.statistics.intervals import bounded_interval

if TYPE_CHECKING:
    from evalq_core.statistics.arrays import Floats

FEWEST_LABELS = 30


class Correction(NamedTuple):
    """`weight` is how far the judge is relied on, from 0 to 1."""

    mean: float
    ci95: tuple[float, float]
    weight: float


def corrected_mean(labels: "Floats", scores: "Floats", judge_mean: float, cases: int) -> Correction:
    """`labels` and `scores` are of the sample, from 0 to 1. `judge_mean` is of all the `cases`."""
    import numpy as np  # Most runs have no labels, and need no numpy.

    sample = labels.size
    # One made-up row of each kind, so that a small sample never makes the judge look flawless.
    padded_labels, padded_scores = np.append(labels, [0, 0, 1, 1]), np.append(scores, [0, 1, 0, 1])
    slope = np.cov(padded_labels, padded_scores)[0, 1] / padded_scores.var(ddof=1)
    weight = float(np.clip(slope, 0, 1))
    unexplained = (padded_labels - weight * padded_scores).var(ddof=2) / padded_labels.var(ddof=1)
    dispersion = padded_labels.var() / (padded_labels.mean() * (1 - padded_labels.mean()))

    mean = float(np.clip(labels.mean() + weight * (judge_mean - scores.mean()), 0, 1))
    size = float(np.clip(1 / (unexplained * (1 / sample - 1 / cases) + 1 / cases), sample, cases))
    variance = float(dispersion * mean * (1 - mean) * size / (size - 1))
    return Correction(mean, bounded_interval(size, mean, variance), weight)
