"""What `draft` wrote, and what it left out."""

import shlex
from pathlib import Path

from evalq.reports.reasons import count_reasons
from evalq.reports.wording import money
from evalq.views.labels import margin
from evalq.views.page import Page
from evalq_core.analysis.drafts import Draft
from evalq_core.wording import count


def draft_page(draft: Draft) -> Page:
    page = Page()
    file = Path(draft.output)
    output = str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
    made = f"{count(draft.written, 'case')} from {count(draft.documents, 'document')}"
    page.text(f"Wrote {made} to {output}" if draft.written else "Wrote nothing", "bold")
    page.text(f"Run {draft.id}, {money(draft.cost.total)}", "dim")
    page.gap()
    dropped = draft.dropped
    reasons = [
        (dropped.unquoted, f"{dropped.unquoted:,} whose quote is not in the passage"),
        (dropped.duplicate, count(dropped.duplicate, "near-duplicate")),
        (dropped.empty, f"{dropped.empty:,} empty"),
        (draft.spare, f"{draft.spare:,} more than you asked for"),
    ]
    if said := [text for number, text in reasons if number]:
        page.text(", ".join(said), label=margin("Dropped"))
    for (_, reason), _ in count_reasons(draft, errors=True).most_common(1):
        page.excerpt(f"{draft.errors:,}, most often: {reason}", "red", margin("Errors"), lines=3)
    notes = list(draft.notes)
    if draft.written < draft.asked:
        notes.append(f"That is fewer than the {draft.asked:,} that were asked for.")
    for note in notes:
        page.text(note, "yellow", margin("Note"))
    if draft.written:
        review = "A model wrote these cases, so read them before you rely on them."
        if draft.unanswerable:
            review += (
                f" Check that no document answers the {draft.unanswerable:,} with `answerable` "
                "false: the model saw one passage for each."
            )
        page.text(review, label=margin("Review"))
        command = f"evalq init {shlex.quote(output)}    # add your application's URL to test it"
        page.verbatim(command, "cyan", margin("Next"))
    return page
