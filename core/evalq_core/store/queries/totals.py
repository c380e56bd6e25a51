"""Figures about the whole database, for monitoring. Only the active runs' tasks are read."""

from sqlalchemy import func, select
from sqlmodel import select as select_rows

from evalq_core.store.database import Database
from evalq_core.store.runs import IS_DERIVED
from evalq_core.store.schema.columns import AnyRow
from evalq_core.store.schema.service_tables import NOTICES
from evalq_core.store.schema.tables import ACTIVE, RUNS, TASKS, Run

_SUMMED = ("calls", "refusals", "tasks_failed", "spent", "unpriced_calls")


def run_totals(database: Database) -> list[AnyRow]:
    """For each `benchmark` and `status`: the number of `runs`, and the sum of each counter."""
    keys = RUNS.c.benchmark, RUNS.c.status
    sums = (func.sum(RUNS.c[name]).label(name) for name in _SUMMED)
    return list(database.rows(select(*keys, func.count().label("runs"), *sums).group_by(*keys)))


def queue_depths(database: Database) -> dict[str, int]:
    """Tasks that could start now, by queue. The broker holds only a few chunks of them."""
    active = select(RUNS.c.id).where(RUNS.c.status.in_(ACTIVE))
    query = (
        select(TASKS.c.queue, func.count())
        .where(TASKS.c.run_id.in_(active), TASKS.c.status.in_(("ready", "suspect", "queued")))
        .group_by(TASKS.c.queue)
    )
    return dict(database.rows(query))


def latest_runs(database: Database) -> list[Run]:
    """The complete runs of each benchmark's latest group in each environment, oldest first.

    A run of only some of the cases does not speak for the benchmark, and is passed over.
    """
    complete = (RUNS.c.status == "complete") & RUNS.c.limited_from.is_(None) & ~IS_DERIVED
    complete &= RUNS.c.stop_json.is_(None)
    keys = RUNS.c.benchmark, func.lower(RUNS.c.environment)
    newest_first = RUNS.c.created_at.desc(), RUNS.c.number.desc()
    rank = func.row_number().over(partition_by=keys, order_by=newest_first)
    ranked = select(RUNS.c.group_id, rank.label("place")).where(complete).subquery()
    groups = select(ranked.c.group_id).where(ranked.c.place == 1)
    query = select_rows(Run).where(complete, RUNS.c.group_id.in_(groups)).order_by(RUNS.c.number)
    return database.objects(query)


def unsent_notices(database: Database) -> int:
    return int(database.scalars(select(func.count()).select_from(NOTICES))[0])
