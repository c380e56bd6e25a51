"""People's own judgements of answers, which `calibrate` holds a metric against.

A label belongs to an answer and a metric, not to a run. It shows in every run of the benchmark
that has the same answer to the same case, such as a rescored one, and it outlives pruning.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import func, select

from evalq_core.errors import InputError
from evalq_core.jsontext import digest
from evalq_core.store.archive_rows import LabelRow
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, MetricResult, case_results
from evalq_core.store.schema.calibration_table import CALIBRATION_RUNS
from evalq_core.store.schema.columns import Now, upsert
from evalq_core.store.schema.label_table import LABELS
from evalq_core.store.schema.tables import CASES, Run


class LabelledAnswer(NamedTuple):
    """A label, and the scores of the repeats that gave its answer, by repeat."""

    label: LabelRow
    position: int
    scores: dict[int, MetricResult]


def set_label(
    database: Database,
    run: Run,
    result: CaseResult,
    metric: str,
    good: bool | None,
    *,
    at_random: bool = False,
) -> None:
    """Stores a label for an answer. None takes it away. A change of mind keeps `at_random`."""
    if all(known.name != metric for known in run.config.metrics):
        raise InputError(f"Run {run.id} was not scored for {metric!r}.")
    if result.output is None:
        raise InputError(f"Case {result.case.id!r} has no answer to label in run {run.id}.")
    key = {"benchmark": run.benchmark, "metric": metric, "answer_hash": _answer_hash(result)}
    if good is None:
        database.change(LABELS.delete().filter_by(**key))
    else:
        label = {"value": float(good), "updated_at": Now(), "at_random": at_random}
        changed = label if at_random else ("value", "updated_at")
        database.put(LABELS, {**key, **label, "case_id": result.case.id}, *changed)


def labels_on(database: Database, run: Run, result: CaseResult) -> dict[str, bool]:
    """One answer's labels, by metric."""
    query = select(LABELS.c.metric, LABELS.c.value).where(
        LABELS.c.benchmark == run.benchmark, LABELS.c.answer_hash == _answer_hash(result)
    )
    return {metric: bool(value) for metric, value in database.rows(query)}


def labelled_answers(database: Database, run: Run, metric: str) -> list[LabelledAnswer]:
    """The answers of a run that have a label, in the dataset's order."""
    query = (
        select(CASES.c.position, LABELS)
        .join(LABELS, LABELS.c.case_id == CASES.c.id)
        .where(CASES.c.dataset_id == run.dataset_id)
        .where(LABELS.c.benchmark == run.benchmark, LABELS.c.metric == metric)
    )
    rows = database.rows(query)
    given = {row.answer_hash: row for row in rows}
    scores: dict[tuple[int, str], dict[int, MetricResult]] = defaultdict(dict)
    for result in case_results(database, run, sorted({row.position for row in rows})):
        if (answer_hash := _answer_hash(result)) in given:
            score = result.scores.get(metric, MetricResult("pending"))
            scores[result.position, answer_hash][result.repeat] = replace(score, details=None)
    return [
        LabelledAnswer(
            LabelRow(*(getattr(given[answer_hash], name) for name in LabelRow._fields)),
            position,
            by_repeat,
        )
        for (position, answer_hash), by_repeat in scores.items()
    ]


def random_label_counts(database: Database, benchmark: str) -> dict[str, int]:
    """How many answers were labelled at random in all of a benchmark's runs, by metric."""
    wanted = LABELS.c.benchmark == benchmark, LABELS.c.at_random
    query = select(LABELS.c.metric, func.count()).where(*wanted).group_by(LABELS.c.metric)
    return dict(database.rows(query))


def restore_labels(database: Database, benchmark: str, labels: Iterable[LabelRow]) -> None:
    """Stores labels from elsewhere. An answer that already has a label keeps it."""
    with database.write() as connection:
        insert = upsert(connection, LABELS).on_conflict_do_nothing()
        for label in labels:
            connection.execute(insert, label._asdict() | {"benchmark": benchmark})


def note_calibration_runs(database: Database, runs: Iterable[Run]) -> None:
    for run in runs:
        database.put(CALIBRATION_RUNS, {"run_id": run.id})


def _answer_hash(result: CaseResult) -> str:
    """Covers all that the person saw: an answer may be faithful to one context and not another."""
    written = result.answer and (result.answer.raw or result.answer.text)
    return digest([result.case.id, result.case.question_hash, result.context, written])
