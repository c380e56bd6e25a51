"""What to look at next: the worst cases, and the command to type."""

import shlex
from operator import attrgetter

from evalq_core.analysis.records import can_resume
from evalq_core.record import RunRecord, WorstCase
from evalq_core.store.schema.tables import ANSWER, CAP_REACHED

# Cheap tasks tend to end first, so the spending so far understates what is left.
_HEADROOM = 2
_WORST_SHOWN = 3


def next_command(record: RunRecord) -> str | None:
    if record.status in ("queued", "running"):
        return f"evalq wait {record.id}"
    if record.trustworthy:
        return _show_worst_case(record)
    if record.status == "complete" and (fix := _own_fix(record)):
        return fix
    if not can_resume(record):
        return None
    command = f"evalq resume {record.id}"
    if record.max_cost is not None and record.cause == CAP_REACHED:
        command += f" --max-cost {_cap_to_finish(record, record.max_cost):g}"
    if record.progress.errors:
        command += " --retry-errors"
    return command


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
    return chosen[:_WORST_SHOWN]


def _own_fix(record: RunRecord) -> str | None:
    if ANSWER in record.steps_to_fix:
        return "Fix the target's code or settings, then run the benchmark again."
    if broken := [name for name in record.scores if name in record.steps_to_fix]:
        return f"Fix the code of {', '.join(broken)}, then: evalq rescore {record.id}"
    return None


def _show_worst_case(record: RunRecord) -> str | None:
    if not record.worst:
        return None
    worst = worst_cases(record)[0]
    can_be_typed = worst.id.isprintable() and len(worst.id) <= 40
    return f"evalq show {record.id} --case {shlex.quote(worst.id) if can_be_typed else 'ID'}"


def _cap_to_finish(record: RunRecord, cap: float) -> float:
    progress = record.progress
    projected = (progress.spent or cap) * progress.total / max(progress.done, 1)
    return float(f"{max(projected, cap) * _HEADROOM:.2g}")
