"""Errors that come of the user's own code or settings.

Trying again does not mend them, and once they are fixed the run cannot be resumed.
"""

import re

from evalq_core.record import RunRecord

_OF_THE_TARGET = re.compile(
    r" raised \w+: |returned a mapping without the key|^The target's (answer|context) must be"
    r"|Check `response\.|For plain text, set `response|Give the final `url`"
    r"|Raise max_output_tokens"
)


def target_needs_fixing(record: RunRecord) -> bool:
    """Whether that explains most of its failures."""
    reasons = record.target.failure_reasons if record.target else {}
    own = sum(times for why, times in reasons.items() if _OF_THE_TARGET.search(why))
    return 2 * own > sum(reasons.values())


def metric_needs_fixing(record: RunRecord, name: str) -> bool:
    """Whether most of its errors are the doing of the user's code, whose name they begin with."""
    summary, kind = record.scores[name], record.scorers[name]["kind"]
    marks = (f"{kind} raised ", f"{kind}: ")
    own = sum(times for why, times in summary.error_reasons.items() if why.startswith(marks))
    listed = sum(summary.error_reasons.values()) - summary.target_errors
    return ":" in kind and own > 0 and 2 * own > listed
