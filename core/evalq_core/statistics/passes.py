"""Unbiased estimates, from one case's repeats, of the chance that k tries pass."""

from functools import lru_cache
from math import comb


@lru_cache(maxsize=1024)
def pass_rates(repeats: int, passes: int) -> tuple[tuple[float, float], ...]:
    """pass^k and pass@k, for each k from 1 to `repeats`."""
    return tuple(
        (comb(passes, k) / comb(repeats, k), 1 - comb(repeats - passes, k) / comb(repeats, k))
        for k in range(1, repeats + 1)
    )
