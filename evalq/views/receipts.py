"""What a command that changes something says when it has."""

from evalq.reports.wording import money, unmetered
from evalq.views.page import Page
from evalq_core.analysis.records import can_resume
from evalq_core.record import RunRecord
from evalq_core.store.retention import Pruned
from evalq_core.wording import count


def sentence(text: str) -> Page:
    page = Page()
    page.verbatim(text)
    return page


def cancellation_page(record: RunRecord) -> Page:
    if record.status != "cancelled":
        return sentence(f"Run {record.id} is already {record.status}. Nothing was changed.")
    progress = record.progress
    cost = "; ".join([f"cost {money(progress.spent)}", *unmetered(record.cost)])
    page = sentence(
        f"Run {record.id} is cancelled: {progress.done:,} of {count(progress.total, 'task')} "
        f"done, {cost}."
    )
    if can_resume(record):
        page.verbatim(f"To take it up again: evalq resume {record.id}", "dim")
    return page


def pruning_page(pruned: Pruned) -> Page:
    entries = (
        f"{pruned.cache_entries:,} cache {'entry' if pruned.cache_entries == 1 else 'entries'}"
    )
    verb = "Would delete" if pruned.dry_run else "Deleted"
    page = sentence(f"{verb} {count(len(pruned.runs), 'run')} and {entries}.")
    if pruned.traces:
        page.verbatim(f"{verb} {count(pruned.traces, 'received trace')}.")
    if pruned.runs:
        page.text(" ".join(pruned.runs), "dim")
    return page
