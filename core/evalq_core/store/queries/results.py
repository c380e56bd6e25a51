"""Reads a run's rows, a page at a time so that memory stays flat."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, func, select

from evalq_core.cases.answers import recorded_answer
from evalq_core.cases.case import Answer, Case
from evalq_core.errors import BadRequest, NotFound, UserFault
from evalq_core.store.answers import ANSWER_COLUMNS, answer_from
from evalq_core.store.database import Database
from evalq_core.store.datasets import CASE_COLUMNS, case_from
from evalq_core.store.paging import PAGE, Read, among, pages, spans
from evalq_core.store.recordings import recordings_read
from evalq_core.store.schema.tables import ANSWER, CASES, FINAL, TASKS, Run
from evalq_core.store.transcripts import stored_repeat, transcripts_at, transcripts_read

_NUMBERS_PAGE = 5000


@dataclass(frozen=True, slots=True)
class MetricResult:
    """One metric's result for a case. `status` is scored, skipped, error or pending."""

    status: str
    value: float | None = None
    reason: str | None = None
    details: dict[str, Any] | None = None
    cause: str | None = None


@dataclass(slots=True)
class CaseResult:
    """One repeat of a case, with its answer, if it has one, and its scores.

    `answer_status` is recorded, answered, error or pending; `error` says why the target failed.
    `tokens` are the target's input and output tokens for the answer, if it reported them.
    """

    position: int
    repeat: int
    case: Case
    answer: Answer | None
    answer_status: str = "recorded"
    error: str | None = None
    error_details: dict[str, Any] | None = None
    scores: dict[str, MetricResult] = field(default_factory=dict)
    tokens: int | None = None

    @property
    def output(self) -> str | None:
        return self.answer.text if self.answer else None

    @property
    def context(self) -> list[str] | None:
        """The context that the metrics saw, or the case's own when there is no answer."""
        return (self.answer or self.case).context


class CaseKey(NamedTuple):
    position: int
    id: str
    question_hash: str
    metadata: dict[str, Any] | None


class StepRow(NamedTuple):
    """A task without its texts. `status` is the task's own, so it may be unfinished."""

    position: int
    repeat: int
    status: str
    value: float | None
    parts: dict[str, float] | None
    cause: str | None
    reason: str | None
    latency: float | None
    failed_before: bool
    cut_off: bool
    first_token: float | None


def case_results(
    database: Database,
    run: Run,
    positions: Sequence[int] | None = None,
    *,
    transcripts: bool = False,
) -> Iterator[CaseResult]:
    """Every repeat of the cases at `positions`, or of all cases in the dataset's order."""
    wanted = range(run.cases) if positions is None else positions
    reads = [*_reads(run)]
    if run.config.recorded_repeats > 1:
        reads.append(recordings_read(run.dataset_id, "changes"))
    if transcripts and run.config.has_answer_rows:
        reads.append(transcripts_read(run))
    for span in spans(database, wanted, max(1, PAGE // run.config.repeats), *reads):
        yield from results_at(database, run, span, transcripts=transcripts)


def results_for(database: Database, run: Run, case_id: str) -> list[CaseResult]:
    """One case's repeats, with their transcripts."""
    wanted = CASES.c.dataset_id == run.dataset_id, CASES.c.id == case_id
    if not (positions := database.scalars(select(CASES.c.position).where(*wanted))):
        raise NotFound(f"Run {run.id} has no case {case_id!r}.")
    return results_at(database, run, positions, transcripts=True)


def results_at(
    database: Database, run: Run, positions: Sequence[int], *, transcripts: bool = False
) -> list[CaseResult]:
    """The repeats of a few cases, all at once and in the order given."""
    config = run.config
    steps = [ANSWER, *(metric.name for metric in config.metrics)]
    cases, tasks = (
        database.rows(query.where(among(position, positions))) for query, position in _reads(run)
    )
    found = {row.position: case_from(row) for row in cases}
    changes = {}
    if config.recorded_repeats > 1:
        query, at = recordings_read(run.dataset_id, "changes")
        changes = {row[:2]: row[2] for row in database.rows(query.where(among(at, positions)))}
    results = {
        (position, repeat): CaseResult(
            position, repeat, case, recorded_answer(case), scores=dict.fromkeys(steps[1:], _PENDING)
        )
        for position in positions
        if (shared := found.get(position))
        for repeat in range(config.repeats)
        for case in [shared.changed(changes.get((position, repeat)))]
    }
    for task in tasks:
        step, position, repeat, status, value, reason, details, cause, *answer = task
        result = results[position, repeat]
        if step == ANSWER:
            result.answer = answer_from(answer, result.case)
            result.answer_status = status if status in FINAL else "pending"
            if status == "error":
                result.error, result.error_details = reason, details
            elif details:
                result.tokens = details.get("tokens")
        elif status in FINAL:
            result.scores[step] = MetricResult(status, value, reason, details, cause)
    if transcripts and (kept := transcripts_at(database, run, positions)):
        for (position, repeat), result in results.items():
            if result.answer and (transcript := kept.get((position, stored_repeat(run, repeat)))):
                result.answer = replace(result.answer, **transcript)
    return list(results.values())


def case_keys(database: Database, run: Run, *, metadata: bool = False) -> Iterator[CaseKey]:
    """What identifies each case, in the dataset's order."""
    query = (
        select(CASES.c.position, CASES.c.id, CASES.c.question_hash)
        .add_columns(*([CASES.c.extra] if metadata else []))
        .where(CASES.c.dataset_id == run.dataset_id)
        .order_by(CASES.c.position)
    )
    for rows in pages(database, query, CASES.c.position, run.cases, _NUMBERS_PAGE):
        for row in rows:
            yield CaseKey(row[0], row[1], row[2], row[3] if metadata else None)


def step_rows(database: Database, run: Run, step: str) -> Iterator[StepRow]:
    """One metric's rows, or with `ANSWER` the target's, by position and then repeat."""
    return map(StepRow._make, step_columns(database, run, step, StepRow._fields))


def count_answers(database: Database, run: Run) -> int:
    """The answers that the target gave, or that the dataset recorded with a transcript or cost."""
    answered = TASKS.c.run_id == run.id, TASKS.c.step == ANSWER, TASKS.c.status == "answered"
    return int(database.scalars(select(func.count()).where(*answered))[0])


def was_streamed(database: Database, run: Run) -> bool:
    """Whether any of the run's answers has a time to first token."""
    timed = TASKS.c.run_id == run.id, TASKS.c.step == ANSWER, TASKS.c.first_token.is_not(None)
    return bool(database.scalars(select(TASKS.c.id).where(*timed).limit(1)))


def step_columns(
    database: Database, run: Run, step: str, names: Iterable[str], *wanted: ColumnElement[bool]
) -> Iterator[Any]:
    """Some columns of a step's tasks, by position and then repeat. Fewer columns are quicker."""
    query = select(*(TASKS.c[name] for name in names)).order_by(TASKS.c.position, TASKS.c.repeat)
    query = query.where(TASKS.c.run_id == run.id, TASKS.c.step == step, *wanted)
    size = max(1, _NUMBERS_PAGE // run.config.repeats)
    return chain.from_iterable(pages(database, query, TASKS.c.position, run.cases, size))


def steps_to_fix(database: Database, run: Run) -> list[str]:
    """The steps that failed mostly through the user's own code or settings."""
    if not run.tasks_failed:
        return []
    causes = [UserFault.cause] + [BadRequest.cause] * (count_answers(database, run) == 0)
    query = (
        select(TASKS.c.step)
        .where(TASKS.c.run_id == run.id, TASKS.c.status == "error")
        .where(TASKS.c.cause.is_distinct_from("target"))
        .group_by(TASKS.c.step)
        .having(func.count().filter(TASKS.c.cause.in_(causes)) * 2 > func.count())
    )
    return sorted(database.scalars(query))


_PENDING = MetricResult("pending")
_RESULT_COLUMNS = ("step", "position", "repeat", "status", "value", "reason", "details", "cause")


def _reads(run: Run) -> tuple[Read, Read]:
    """The queries for a run's cases, and for its tasks."""
    steps = [ANSWER, *(metric.name for metric in run.config.metrics)]
    cases = select(CASES.c.position, *CASE_COLUMNS).where(CASES.c.dataset_id == run.dataset_id)
    tasks = select(*(TASKS.c[name] for name in (*_RESULT_COLUMNS, *ANSWER_COLUMNS)))
    tasks = tasks.where(TASKS.c.run_id == run.id, TASKS.c.step.in_(steps))
    return (cases, CASES.c.position), (tasks, TASKS.c.position)
