"""A benchmark's whole history, read without loading every run."""

from typing import NamedTuple

from sqlalchemy import func, select
from sqlmodel import select as select_rows

from evalq_core.store.database import Database
from evalq_core.store.runs import IS_DERIVED
from evalq_core.store.schema.tables import RUNS, Run

_NEWEST_FIRST = RUNS.c.created_at.desc(), RUNS.c.number.desc()


class RunHeading(NamedTuple):
    """The columns of a run that place it in the history."""

    id: str
    group_id: str
    environment: str | None
    rescored_from: str | None
    limited_from: int | None


def run_headings(database: Database, benchmark: str) -> list[RunHeading]:
    """The benchmark's own runs, newest first."""
    query = select(*(RUNS.c[name] for name in RunHeading._fields))
    query = query.where(RUNS.c.benchmark == benchmark, ~IS_DERIVED).order_by(*_NEWEST_FIRST)
    return list(map(RunHeading._make, database.rows(query)))


def newest_of_each_kind(database: Database, benchmark: str) -> list[Run]:
    """The runs, newest first, without those that a later one repeated to the same end."""
    same = ("model", "prompt_version", "environment", "dataset_fingerprint", "config_json")
    ending = RUNS.c.status, RUNS.c.tasks_failed
    place = func.row_number().over(
        partition_by=(*(RUNS.c[name] for name in same), *ending), order_by=_NEWEST_FIRST
    )
    ranked = (
        select(RUNS.c.id, place.label("place"))
        .where(RUNS.c.benchmark == benchmark, ~IS_DERIVED)
        .subquery()
    )
    query = select_rows(Run).where(RUNS.c.id.in_(select(ranked.c.id).where(ranked.c.place == 1)))
    return database.objects(query.order_by(*_NEWEST_FIRST))
