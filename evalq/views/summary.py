"""A run's summary."""

from collections.abc import Sequence

from evalq.views.advice import next_steps
from evalq.views.page import Page
from evalq_core.record import RunRecord


def summaries_page(records: Sequence[RunRecord]) -> Page:
    page = Page()
    for record in records:
        page.text(f"Run {record.id}: {record.status}. {record.reason or ''}")
        page.table(
            [[n, str(s.mean), str(s.scored), str(s.errors)] for n, s in record.scores.items()]
        )
        if not record.trustworthy:
            page.verbatim(next_steps(record)[0])
    return page


def cancellation_page(record: RunRecord) -> Page:
    return summaries_page([record])
