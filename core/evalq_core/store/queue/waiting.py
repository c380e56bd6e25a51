"""Why a run's calls are waiting. Workers store it with the run, for whoever watches."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from sqlalchemy import Connection, select

from evalq_core.store.database import Database
from evalq_core.store.schema.columns import Now
from evalq_core.store.schema.tables import RUNS, Run

WORTH_TELLING_SECONDS = 2.0


class Wait(NamedTuple):
    """A reason that holds for `seconds`. With `is_retry`, the next try comes as they end."""

    why: str
    seconds: float
    is_retry: bool = True


def store_wait(connection: Connection, run_id: str, wait: Wait) -> None:
    """Replaces the run's last wait. The caller holds the run's lock."""
    until = float(connection.execute(select(Now())).scalar_one()) + wait.seconds
    this_run = RUNS.c.id == run_id
    last = connection.execute(select(RUNS.c.waiting).where(this_run)).scalar_one()
    if not wait.is_retry and last and last["is_retry"] and last["until"] > until - wait.seconds:
        return  # The time of the next try says more.
    waiting = {"why": wait.why, "until": until, "is_retry": wait.is_retry}
    connection.execute(RUNS.update().where(this_run).values(waiting=waiting))


def waiting_for(database: Database, runs: Sequence[Run]) -> str | None:
    """What these runs wait for now, as in "rate limited by gpt-5.6-terra, next try in 40 s"."""
    waits = [run.waiting for run in runs if run.waiting]
    if not waits:
        return None
    wait = max(waits, key=lambda wait: wait["until"])
    if (left := wait["until"] - database.now()) <= 0:
        return None
    return f"{wait['why']}, next try in {ceil(left)} s" if wait["is_retry"] else str(wait["why"])
