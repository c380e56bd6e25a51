"""A 95% interval for the mean of scores that lie between 0 and 1."""

import math

ALPHA = 0.05
Z95 = 1.959963984540054


def bounded_interval(n: float, mean: float, variance: float) -> tuple[float, float]:
    """Wilson's interval, extended from binary scores to any score in [0, 1].

    `variance` is the sample variance, and 0 for a single score.
    """
    mean = min(max(mean, 0.0), 1.0)
    spread = min(max(variance, 0.0) * (n - 1) / n, mean * (1 - mean))
    low = mean - margin_towards_bound(n, mean, spread)
    high = mean + margin_towards_bound(n, 1 - mean, spread)
    return max(low, 0.0), min(high, 1.0)


def margin_towards_bound(n: float, room: float, spread: float, z: float = Z95) -> float:
    """How far the true mean may lie from the sample's, towards a bound that is `room` away.

    A sample can miss rare extreme values altogether, so its own variance (`spread`, divided by n)
    is too hopeful. Each candidate mean is tested with the variance that the scores would have if
    just enough of them sat at the bound to produce it.
    """
    if room <= 0:
        return 0.0
    step = room + spread / room
    # The continuity correction: half a step where few scores leave the bound, none where all do.
    start = max(room - spread / room / (2 * n), 0.0)
    # The smaller root of n (start - m)^2 = z^2 m (step - m), in a form that loses no digits.
    weight = z**2 / n
    root = math.sqrt(weight * (weight * step**2 + 4 * start * (step - start)))
    return room - 2 * start**2 / (2 * start + weight * step + root)
