"""Holds back the cases of a run that may stop early, and releases them or skips them.

A held case's tasks are all `waiting`. `Run.released` counts the cases that have been let go.
"""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, null, select, true

from evalq_core.record import EarlyStop
from evalq_core.store.creation import recount
from evalq_core.store.database import Database
from evalq_core.store.runs import lock_run
from evalq_core.store.schema.tables import ANSWER, RUNS, TASKS, UNREACHED, Run

_NOT_REACHED = "the run stopped early"
_UNDER_WAY = ("ready", "suspect", "queued", "running")
_BATCH = 5000


def positions_under_way(database: Database, run: Run) -> list[int]:
    """The released cases that have not ended. A score waits only for an answer among them."""
    unfinished = TASKS.c.run_id == run.id, TASKS.c.status.in_(_UNDER_WAY)
    return list(database.scalars(select(TASKS.c.position).where(*unfinished)))


def release(database: Database, run: Run, positions: Sequence[int]) -> None:
    """Lets the next cases go, unless the run has moved on since it was read."""
    with database.write() as connection:
        if not _is_as_read(connection, run):
            return
        for start in range(0, len(positions), _BATCH):
            among = TASKS.c.position.in_(positions[start : start + _BATCH])
            # Naming the steps lets the index on cases reach the position.
            steps = TASKS.c.step.in_([ANSWER] if run.config.target else run.config.metric_names)
            connection.execute(
                TASKS.update().where(*_held(run), steps, among).values(status="ready")
            )
        _change(connection, run, released=(run.released or 0) + len(positions))


def stop_early(database: Database, run: Run, stop: EarlyStop) -> None:
    """Stores the decision and skips the held cases, unless the run has moved on."""
    with database.write() as connection:
        if not _is_as_read(connection, run):
            return
        skip = TASKS.update().values(status="skipped", cause=UNREACHED, reason=_NOT_REACHED)
        connection.execute(skip.where(*_held(run)))
        _change(connection, run, released=None, stop_json=stop.to_dict())
        recount(connection, run.id)


def reopen_unreached(connection: Connection, run: Run) -> None:
    """Takes back a locked run's early stop, so that it goes on to its last case."""
    skipped = TASKS.update().where(TASKS.c.run_id == run.id, TASKS.c.cause == UNREACHED)
    skipped = skipped.values(cause=null(), reason=null())
    is_first = TASKS.c.step == ANSWER if run.config.target else true()
    connection.execute(skipped.where(is_first).values(status="ready"))
    connection.execute(skipped.values(status="waiting"))
    _change(connection, run, stop_json=null())


def _held(run: Run) -> tuple[ColumnElement[bool], ...]:
    return TASKS.c.run_id == run.id, TASKS.c.status == "waiting"


def _is_as_read(connection: Connection, run: Run) -> bool:
    now = lock_run(connection, run.id)
    return now.is_active and (now.resumes, now.released) == (run.resumes, run.released)


def _change(connection: Connection, run: Run, **values: object) -> None:
    connection.execute(RUNS.update().where(RUNS.c.id == run.id).values(**values))
