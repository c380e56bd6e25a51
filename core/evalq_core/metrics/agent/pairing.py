"""Pairs as many expected calls as possible with calls that were made.

`fits[e]` holds the made calls that would do for the expected call `e`. A pairing maps an expected
call to a made one.
"""

from collections import deque
from collections.abc import Sequence


def pair_in_any_order(fits: Sequence[Sequence[int]]) -> dict[int, int]:
    """A maximum bipartite matching, by augmenting paths."""
    pairs: dict[int, int] = {}
    owners: dict[int, int] = {}
    for start in range(len(fits)):
        reached_from: dict[int, int] = {}
        waiting, free = deque([start]), None
        while waiting and free is None:
            expected = waiting.popleft()
            for made in fits[expected]:
                if made not in reached_from:
                    reached_from[made] = expected
                    if made not in owners:
                        free = made
                        break
                    waiting.append(owners[made])
        while free is not None:
            expected = owners[free] = reached_from[free]
            pairs[expected], free = free, pairs.get(expected)
    return pairs


def pair_in_order(fits: Sequence[Sequence[int]], calls_made: int) -> dict[int, int]:
    """A longest common subsequence."""
    # most[e][m] is the number of pairs that the calls from e and from m onwards can make.
    most = [[0] * (calls_made + 1) for _ in range(len(fits) + 1)]
    fitting = [set(each) for each in fits]
    for e in reversed(range(len(fits))):
        row, below = most[e], most[e + 1]
        for m in reversed(range(calls_made)):
            row[m] = below[m + 1] + 1 if m in fitting[e] else max(below[m], row[m + 1])
    pairs, e, m = {}, 0, 0
    while most[e][m]:
        if m in fitting[e]:
            pairs[e] = m
            e, m = e + 1, m + 1
        elif most[e][m + 1] == most[e][m]:
            m += 1
        else:
            e += 1
    return pairs
