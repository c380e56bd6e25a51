"""People's own judgements of answers, which `calibrate` holds a metric against.

A label belongs to an answer and a metric, not to a run. It shows in every run of the benchmark
that has the same answer to the same case, such as a rescored one, and it outlives pruning.
"""

from collections import defaultdict
from statistics import fmean

from sqlalchemy import Double, select

from evalq_core.errors import InputError
from evalq_core.jsontext import digest
from evalq_core.store.database import Database
from evalq_core.store.queries.results import CaseResult, case_results
from evalq_core.store.schema.columns import Label, Now
from evalq_core.store.schema.tables import CASES, Run, Stored, column, table_of


class StoredLabel(Stored, table=True):
    """A person's label of one answer for one metric: 1 for good, 0 for bad."""

    __tablename__ = "evalq_label"
    benchmark: str = column(Label, primary_key=True)
    answer_hash: str = column(Label, primary_key=True)
    metric: str = column(Label, primary_key=True)
    case_id: str = column(Label)
    value: float = column(Double)
    updated_at: float = column(Double)


LABELS = table_of(StoredLabel)


def set_label(
    database: Database, run: Run, result: CaseResult, metric: str, good: bool | None
) -> None:
    """Stores a label for an answer. None takes it away."""
    if all(known.name != metric for known in run.config.metrics):
        raise InputError(f"Run {run.id} was not scored for {metric!r}.")
    if result.output is None:
        raise InputError(f"Case {result.case.id!r} has no answer to label in run {run.id}.")
    key = {"benchmark": run.benchmark, "metric": metric, "answer_hash": _answer_hash(result)}
    if good is None:
        database.change(LABELS.delete().filter_by(**key))
    else:
        label = {"value": float(good), "updated_at": Now()}
        database.put(LABELS, {**key, **label, "case_id": result.case.id}, *label)


def labels_on(database: Database, run: Run, result: CaseResult) -> dict[str, bool]:
    """One answer's labels, by metric."""
    query = select(LABELS.c.metric, LABELS.c.value).where(
        LABELS.c.benchmark == run.benchmark, LABELS.c.answer_hash == _answer_hash(result)
    )
    return {metric: bool(value) for metric, value in database.rows(query)}


def labels_of(database: Database, run: Run, metric: str) -> dict[str, bool | float]:
    """A run's labels by case id. Repeats labelled both ways give the share that are good."""
    query = (
        select(CASES.c.position, LABELS.c.answer_hash, LABELS.c.value)
        .join(LABELS, LABELS.c.case_id == CASES.c.id)
        .where(CASES.c.dataset_id == run.dataset_id)
        .where(LABELS.c.benchmark == run.benchmark, LABELS.c.metric == metric)
    )
    rows = database.rows(query)
    given = {row.answer_hash: row.value for row in rows}
    found = defaultdict(list)
    for result in case_results(database, run, sorted({row.position for row in rows})):
        if (value := given.get(_answer_hash(result))) is not None:
            found[result.case.id].append(value)
    return {
        case_id: bool(values[0]) if len(set(values)) == 1 else fmean(values)
        for case_id, values in found.items()
    }


def _answer_hash(result: CaseResult) -> str:
    """Covers all that the person saw: an answer may be faithful to one context and not another."""
    return digest([result.case.id, result.case.question_hash, result.context, result.output])
