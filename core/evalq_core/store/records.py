"""Benchmark records, and the ledger that their cost comes from."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from evalq_core.providers.call_context import Usage
from evalq_core.record import Cost, Results
from evalq_core.store.database import Database, session_on
from evalq_core.store.runs import lock_run
from evalq_core.store.schema.columns import Now
from evalq_core.store.schema.tables import ANSWER, CACHE, CHARGES, RECORDS, RUNS, TASKS, USER, Run

TOKEN_KINDS = [kind.name for kind in fields(Usage)]


def store_record(database: Database, run: Run, results: Results) -> bool:
    """Completes the run, unless it was completed, stopped or reopened since `run` was read."""
    with database.write() as connection:
        current = lock_run(connection, run.id)
        if not current.is_active or current.resumes != run.resumes:
            return False
        cost = _cost(connection, run.id)
        insert_record(connection, run, results.model_copy(update={"cost": cost}))
        connection.execute(
            RUNS.update()
            .where(RUNS.c.id == run.id)
            .values(status="complete", reason=None, finished_at=Now())
        )
    return True


def insert_record(connection: Connection, run: Run, results: Results) -> None:
    labels = {"model": run.model, "prompt_version": run.prompt_version, "date": run.created_at}
    connection.execute(RECORDS.insert().values(run_id=run.id, results=results.to_dict(), **labels))


def stored_results(database: Database, run_ids: Sequence[str]) -> dict[str, Results]:
    found: dict[str, Results] = {}
    for start in range(0, len(run_ids), 500):
        query = select(RECORDS.c.run_id, RECORDS.c.results)
        rows = database.rows(query.where(RECORDS.c.run_id.in_(run_ids[start : start + 500])))
        found |= {run_id: Results.model_validate(results) for run_id, results in rows}
    return found


def cost_so_far(database: Database, run_id: str) -> Cost:
    with database.read() as connection:
        return _cost(connection, run_id)


def may_have_used_cache(database: Database, run: Run, metric: str) -> bool:
    """Whether fewer replies were billed than answers were scored, with a cache to explain it."""
    with database.read() as connection:
        older = select(CACHE.c.key).where(CACHE.c.created_at < run.created_at).limit(1)
        if not run.config.cache or connection.scalar(older) is None:
            return False
        billed = _count(connection, CHARGES.c.run_id == run.id, CHARGES.c.step == metric)
        scores = TASKS.c.run_id == run.id, TASKS.c.step == metric, TASKS.c.status == "scored"
        return billed < _count(connection, *scores)


def refresh_cost(connection: Connection, run_id: str) -> None:
    """Updates a record's cost, for a late charge from a worker that was frozen or cut off."""
    this_record = RECORDS.c.run_id == run_id
    results = connection.execute(select(RECORDS.c.results).where(this_record)).scalar_one()
    results["cost"] = _cost(connection, run_id).to_dict()
    connection.execute(RECORDS.update().where(this_record).values(results=results))


def _cost(connection: Connection, run_id: str) -> Cost:
    keys = (CHARGES.c.step, CHARGES.c.model, CHARGES.c.inherited)
    groups = connection.execute(
        select(
            *keys,
            func.sum(CHARGES.c.cost).label("cost"),
            (func.count() - func.count(CHARGES.c.cost)).label("unpriced"),
            *(func.sum(CHARGES.c[kind]).label(kind) for kind in TOKEN_KINDS),
        )
        .where(CHARGES.c.run_id == run_id)
        .group_by(*keys)
    ).all()

    answers = TASKS.c.run_id == run_id, TASKS.c.step == ANSWER
    unmetered_answers = _count(connection, *answers, TASKS.c.unmetered.is_(True))

    def total(chosen: Sequence[Any]) -> float | None:
        if any(group.unpriced for group in chosen):
            return None
        # Rounding removes only what the order of the additions changed.
        return round(float(sum(group.cost for group in chosen)), 12)

    with session_on(connection) as session:
        run = session.scalars(select(Run).where(RUNS.c.id == run_id)).one()

    return Cost(
        total=total(groups),
        answers=None if unmetered_answers else total([g for g in groups if g.step == ANSWER]),
        scoring=total([g for g in groups if g.step not in (ANSWER, USER)]),
        user=total([g for g in groups if g.step == USER]),
        spent=total([g for g in groups if not g.inherited]),
        unpriced=sorted({group.model for group in groups if group.unpriced}),
        unmetered_answers=unmetered_answers,
        unmetered_metrics=[metric.name for metric in run.config.metrics if metric.spec.is_custom],
        cached_results=run.cached_results,
        tokens={kind: int(sum(getattr(group, kind) for group in groups)) for kind in TOKEN_KINDS},
    )


def _count(connection: Connection, *conditions: ColumnElement[bool]) -> int:
    return connection.execute(select(func.count()).where(*conditions)).scalar_one()
