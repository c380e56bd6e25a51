"""Every benchmark that the database knows: those that were added, and those that were only run."""

from typing import NamedTuple

from sqlalchemy import func, select

from evalq_core.store.database import Database
from evalq_core.store.tables import BENCHMARKS, RUNS


class KnownBenchmark(NamedTuple):
    name: str
    runs: int
    is_added: bool


def known_benchmarks(database: Database) -> list[KnownBenchmark]:
    """The one that ran last comes first, and those that never ran come last."""
    by_latest = (
        select(RUNS.c.benchmark, func.count())
        .group_by(RUNS.c.benchmark)
        .order_by(func.max(RUNS.c.created_at).desc(), func.max(RUNS.c.number).desc())
    )
    with database.read() as connection:
        runs = dict(connection.execute(by_latest).all())
        added = set(connection.scalars(select(BENCHMARKS.c.name)))
    names = [*runs, *sorted(added - runs.keys())]
    return [KnownBenchmark(name, runs.get(name, 0), name in added) for name in names]
