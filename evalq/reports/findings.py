"""What the reports for CI say about single cases."""

from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter

from evalq.reports import wording
from evalq_core.analysis.case_changes import TARGET, case_change, repeats_at
from evalq_core.analysis.comparison_result import CaseChange
from evalq_core.record import RunRecord
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, step_rows
from evalq_core.store.schema.tables import ANSWER, USER_FAILED, Run


def erred_cases(
    database: Database, run: Run, record: RunRecord, limit: int
) -> Iterator[CaseChange]:
    """The first `limit` cases that the target failed on, and as many for each metric's scoring."""
    steps = {ANSWER: TARGET} if record.target and record.target.failures else {}
    steps |= {name: name for name, s in record.scores.items() if s.errors or s.failed_repeats}
    for step, name in steps.items():
        failures = (
            row
            for row in step_rows(database, run, step)
            # A target's failure is told once, not again for each metric that had no answer.
            if row.status == "error"
            and not (step == ANSWER and row.cause == USER_FAILED)
            and not (record.target and step != ANSWER and row.cause == "target")
        )
        positions = [at for at, _ in islice(groupby(failures, attrgetter("position")), limit)]
        for repeats in repeats_at(database, run, positions).values():
            yield case_change(name, [], [r for r in repeats if _failed(r, step)])


def _failed(result: CaseResult, step: str) -> bool:
    return (result.answer_status if step == ANSWER else result.scores[step].status) == "error"


def movement(change: CaseChange) -> str:
    """A case's change in words, such as `went from 0.900 to 0.200`."""
    if change.after is None:
        return "has no score" if change.metric != TARGET else "failed"
    if change.before is None:
        return f"is {wording.score(change.after)}"
    return f"went from {wording.score(change.before)} to {wording.score(change.after)}"


def texts_of(change: CaseChange) -> dict[str, str]:
    """A case's texts, by their labels."""
    expected = change.expected
    texts = {
        "Input": change.input,
        "Expected": " | ".join(expected) if isinstance(expected, list) else expected,
        "Baseline's answer": change.answer_before,
        "Answer": change.answer_after,
        "Note": change.note,
    }
    return {label: text for label, text in texts.items() if text is not None}
