"""The texts behind a few chosen cases, before and after."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from evalq_core.analysis.comparison_result import CaseChange
from evalq_core.cases.case import Case
from evalq_core.jsontext import well_formed
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, results_at
from evalq_core.store.schema.tables import Run

# Stands for the metric of a case that the target failed to answer.
TARGET = "target"


def repeats_at(
    database: Database, run: Run, positions: Sequence[int]
) -> dict[int, list[CaseResult]]:
    found = defaultdict(list)
    for result in results_at(database, run, positions):
        found[result.position].append(result)
    return dict(found)


def case_change(metric: str, before: list[CaseResult], after: list[CaseResult]) -> CaseChange:
    """Takes one case's repeats in each run. `before` is empty when there is no earlier run."""
    old, new = _mean(metric, before), _mean(metric, after)
    delta = None if old is None or new is None else round(new - old, 12)
    rose = delta is not None and delta > 0
    shown = telling_repeat(metric, after, best=rose)
    case = shown.case
    return CaseChange(
        id=case.id,
        metric=metric,
        before=old,
        after=new,
        delta=delta,
        input=input_of(case),
        expected=expected_of(case),
        answer_before=output_of(telling_repeat(metric, before, best=not rose)) if before else None,
        answer_after=output_of(shown),
        note=_note(metric, after),
    )


def telling_repeat(metric: str, repeats: list[CaseResult], *, best: bool) -> CaseResult:
    """The repeat with the best or the worst score, among those that have one if any does."""
    values = _values(metric, repeats)
    if not values:
        return repeats[0]
    return repeats[(max if best else min)(values, key=values.__getitem__)]


def input_of(case: Case) -> str | None:
    if isinstance(case.input, list):
        return well_formed("\n".join(f"{turn['role']}: {turn['content']}" for turn in case.input))
    return case.input and well_formed(case.input)


def expected_of(case: Case) -> str | list[str] | None:
    if isinstance(case.expected, list):
        return [well_formed(text) for text in case.expected]
    return case.expected and well_formed(case.expected)


def output_of(result: CaseResult) -> str | None:
    return result.output and well_formed(result.output)


def _values(metric: str, repeats: list[CaseResult]) -> dict[int, float]:
    scores = (repeat.scores.get(metric) for repeat in repeats)
    return {
        index: score.value
        for index, score in enumerate(scores)
        if score and score.value is not None
    }


def _mean(metric: str, repeats: list[CaseResult]) -> float | None:
    values = _values(metric, repeats)
    return round(fmean(values.values()), 12) if values else None


def _note(metric: str, repeats: list[CaseResult]) -> str | None:
    for repeat in repeats:
        if repeat.answer_status == "error":
            return f"The target failed: {repeat.error}"
        score = repeat.scores.get(metric)
        if score is None:
            continue
        if score.status == "skipped":
            return f"Skipped: {score.reason}"
        if score.status == "error":
            return f"The scoring failed: {score.reason}"
    return None
