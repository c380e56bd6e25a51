"""Every benchmark that the database knows: those that were added, and those that were only run."""

from typing import NamedTuple

from sqlalchemy import func, select
from sqlmodel import select as select_rows

from evalq_core.store.database import Database
from evalq_core.store.runs import IS_DERIVED
from evalq_core.store.schema.calibration_table import CALIBRATION_RUNS
from evalq_core.store.schema.tables import BENCHMARKS, RUNS, Run


class KnownBenchmark(NamedTuple):
    name: str
    runs: int
    is_added: bool


def known_benchmarks(database: Database, *, calibrations: bool = True) -> list[KnownBenchmark]:
    """Every benchmark, from the one that ran last to those that never ran.

    Without `calibrations`, the runs that `calibrate` made of a file do not count, nor do those of
    `prefer` and `draft`.
    """
    by_latest = (
        select(RUNS.c.benchmark, func.count())
        .group_by(RUNS.c.benchmark)
        .order_by(func.max(RUNS.c.created_at).desc(), func.max(RUNS.c.number).desc())
    )
    if not calibrations:
        by_latest = by_latest.where(
            RUNS.c.id.not_in(select(CALIBRATION_RUNS.c.run_id)), ~IS_DERIVED
        )
    runs = dict(database.rows(by_latest))
    added = set(database.scalars(select(BENCHMARKS.c.name)))
    names = [*runs, *sorted(added - runs.keys())]
    return [KnownBenchmark(name, runs.get(name, 0), name in added) for name in names]


def latest_by_environment(
    database: Database, benchmark: str, status: str | None = None
) -> dict[str, Run]:
    """A benchmark's latest runs, newest first, by case-folded environment. "" stands for none."""
    newest_first = RUNS.c.created_at.desc(), RUNS.c.number.desc()
    place = func.row_number().over(partition_by=RUNS.c.environment, order_by=newest_first)
    wanted = select(RUNS.c.id, place.label("place")).where(RUNS.c.benchmark == benchmark)
    ranked = (wanted.where(RUNS.c.status == status) if status else wanted).subquery()
    query = select_rows(Run).where(RUNS.c.id.in_(select(ranked.c.id).where(ranked.c.place == 1)))
    latest: dict[str, Run] = {}
    for run in database.objects(query.order_by(*newest_first)):
        latest.setdefault((run.environment or "").casefold(), run)
    return latest
