"""The exact sign test."""

import math
import sys


def sign_test_p(ups: int, downs: int) -> float:
    """The two-sided p-value: how often a fair coin would split this unevenly."""
    tosses = ups + downs
    log_all = math.lgamma(tosses + 1) - tosses * math.log(2)
    tail = math.fsum(
        math.exp(log_all - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1))
        for heads in range(min(ups, downs) + 1)
    )
    return min(max(float(f"{2 * tail:.9g}"), sys.float_info.min), 1.0)
