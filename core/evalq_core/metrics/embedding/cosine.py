"""The cosine of two vectors."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evalq_core.errors import InputError


def cosine_similarity(a: ArrayLike, b: ArrayLike) -> float:
    """The vectors' cosine, from -1 to 1. Raises InputError, a ValueError, if there is none."""
    first, second = _scaled(a, "first"), _scaled(b, "second")
    if first.size != second.size:
        raise InputError(f"The vectors differ in length: {first.size} and {second.size}.")
    cosine = float(first @ second / np.sqrt((first @ first) * (second @ second)))
    return max(-1.0, min(1.0, cosine))


def _scaled(values: ArrayLike, which: str) -> NDArray[np.float64]:
    """With its largest component at 1, a vector's squares neither overflow nor vanish."""
    not_a_vector = InputError(f"The {which} vector must be a flat, non-empty list of real numbers.")
    try:
        given = np.asarray(values)
        if given.dtype.kind not in "biufO" or given.ndim != 1 or not given.size:
            raise not_a_vector
        vector = given.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise not_a_vector from None
    largest = float(np.abs(vector).max())
    if not np.isfinite(largest):
        raise InputError(f"The {which} vector holds a value that is not finite.")
    if largest == 0:
        raise InputError(f"The {which} vector is zero, so it has no direction.")
    return vector / largest
