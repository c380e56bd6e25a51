"""The cases that a summary names."""

from operator import attrgetter

from evalq_core.record import RunRecord, WorstCase

_SHOWN = 3


def worst_cases(record: RunRecord) -> list[WorstCase]:
    """Each metric's lowest first, since their scales differ. Then other cases, if there is room."""
    ascending = sorted(record.worst, key=attrgetter("value"))
    lowest: dict[str, WorstCase] = {}
    for case in ascending:
        lowest.setdefault(case.metric, case)
    chosen = list(lowest.values())
    for case in ascending:
        if all(case.id != other.id for other in chosen):
            chosen.append(case)
    return chosen[:_SHOWN]
