"""Runs, one to a line."""

from collections.abc import Sequence

from evalq.views.page import Page
from evalq_core.record import RunRecord


def listing_page(records: Sequence[RunRecord]) -> Page:
    page = Page()
    page.table([[record.id, record.benchmark, record.status] for record in records])
    return page
