"""Rows that share an id as the repeats of one case, and recorded cases as a target gets them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from evalq_core.cases.agent_columns import repeat_of
from evalq_core.cases.case import Case, Recording
from evalq_core.cases.reasoning import without_reasoning
from evalq_core.cases.source import Source
from evalq_core.cases.values import as_text

MAX_REPEATS = 100
# A case's row, with its place in the file.
Placed = tuple[str, Case]


def merged(rows: Sequence[Placed], repeats: int, source: Source) -> Case:
    """One case with `repeats` recordings. Its own metadata is what all of its rows agree on."""
    cases = _in_order(_as_conversations(rows), source)
    first = cases[0]
    shared = {
        key: value
        for key, value in first.metadata.items()
        if all(case.metadata.get(key) == value for case in cases)
    }
    base = replace(first, metadata=shared, recordings=None)
    recordings = [_recording(case, base) for case in cases]
    # Too many are refused at the case that has them.
    if len(cases) < repeats <= MAX_REPEATS:
        problem = f"some cases have fewer than {repeats} repeats; the missing ones count as errors."
        source.warn(problem, rows[0][0])
        recordings += [{"changes": {"output": None}}] * (repeats - len(cases))
    return replace(base, recordings=recordings)


def in_each_repeat(case: Case, change: Callable[[Case], Case]) -> Case:
    """The case with a change made to it and to each of its repeats."""
    base = change(case)
    if not base.recordings:
        return base
    repeats = (
        replace(change(case.changed(each.get("changes"))), recordings=[each])
        for each in base.recordings
    )
    return replace(base, recordings=[_recording(repeat, base) for repeat in repeats])


def for_target(case: Case) -> Case:
    """The case without its recorded answers. A conversation's last reply is the expected one."""
    if case.recordings:
        case = case.changed(case.recordings[0].get("changes"))
    if not (case.recordings and case.recordings[0].get("is_example")):
        return replace(case, recordings=None)
    expected = case.expected or without_reasoning(case.output or "") or None
    return replace(case, expected=expected, output=None, recordings=None, input_varies=False)


def _as_conversations(rows: Sequence[Placed]) -> Sequence[Placed]:
    """Repeats' inputs may differ where each is part of a recorded conversation, as in an export."""
    if len({case.question_hash for _, case in rows}) == 1:
        return rows
    for _, case in rows:
        messages = (case.recordings or [Recording()])[0].get("messages")
        if not (messages and isinstance(case.input, list)):
            return rows
    return [(place, replace(case, input_varies=True)) for place, case in rows]


def _in_order(rows: Sequence[Placed], source: Source) -> list[Case]:
    first_place, first = rows[0]
    seen: dict[str, str] = {}
    for place, case in rows if len(rows) > 1 else ():
        label = repeat_of(case)
        if label is None or repeat_of(first) is None:
            problem = f"the id {case.id!r} is already used on {first_place}."
            if place != first_place:
                raise source.error(f"{problem} Give each case its own id.", place)
        elif (earlier := seen.setdefault(as_text(label), place)) != place:
            raise source.error(
                f"the id {case.id!r} is already used on {earlier}, with the same repeat."
                " Give each case its own id, or each of its rows its own repeat.",
                place,
            )
        if case.question_hash != first.question_hash:
            raise source.error(
                f"this repeat of {case.id!r} has another input or expected answer than"
                f" {first_place}. Give each question its own id.",
                place,
            )
    if len(rows) > MAX_REPEATS:
        raise source.error(f"a case may have {MAX_REPEATS} repeats at most.", rows[-1][0])
    # By length first, so that 10 follows 9.
    labelled = ((as_text(repeat_of(case)), case) for _, case in rows)
    return [case for _, case in sorted(labelled, key=lambda each: (len(each[0]), each[0]))]


def _recording(case: Case, base: Case) -> Recording:
    recording = (case.recordings or [Recording()])[0].copy()
    recording.pop("changes", None)
    changes: dict[str, Any] = {
        name: getattr(case, name)
        for name in (case.to_dict() | base.to_dict())
        if name != "recordings" and getattr(case, name) != getattr(base, name)
    }
    if changes:
        recording["changes"] = changes
    return recording
