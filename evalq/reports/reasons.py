"""Why a run's cases failed or were skipped."""

from collections import Counter

from evalq_core.record import RunRecord
from evalq_core.store.creation import NOT_SAMPLED
from evalq_core.store.schema.tables import NO_ANSWER


def count_reasons(record: RunRecord, *, errors: bool) -> Counter[tuple[str, str]]:
    """Counts each step's reasons. A failed answer is every metric's error, and counts once."""
    found: Counter[tuple[str, str]] = Counter()
    if errors and record.target:
        found.update({("target", why): n for why, n in record.target.failure_reasons.items()})
    for name, summary in record.scores.items():
        for reason, times in (summary.error_reasons if errors else summary.skip_reasons).items():
            if reason not in (NOT_SAMPLED, NO_ANSWER):
                found[name, reason] = times
    return found
