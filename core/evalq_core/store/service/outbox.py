"""The runs whose endings are announced, and the messages that wait to be sent."""

import json

from sqlalchemy import ColumnElement
from sqlmodel import select

from evalq_core.jsontext import digest
from evalq_core.store.database import Database
from evalq_core.store.runs import IS_DERIVED
from evalq_core.store.schema.columns import Now
from evalq_core.store.schema.service_tables import NOTICES, WATCHES, Notice
from evalq_core.store.schema.tables import RUNS, Run


def watch_run(database: Database, run_id: str) -> None:
    database.put(WATCHES, {"run_id": run_id, "endings_told": 0})


def untold_endings(database: Database) -> list[Run]:
    """All of them, since any number may have to wait. Preferences come before what they judge."""
    query = (
        select(Run)
        .join(WATCHES, WATCHES.c.run_id == RUNS.c.id)
        .where(RUNS.c.status.in_(("complete", "paused")), WATCHES.c.endings_told <= RUNS.c.resumes)
        .order_by(IS_DERIVED.desc(), RUNS.c.number)
    )
    return database.objects(query)


def is_untold(database: Database, run: Run) -> bool:
    """Whether a server has yet to announce this run's ending."""
    return bool(database.scalars(select(WATCHES.c.run_id).where(_untold(run))))


def tell_ending(database: Database, run: Run, body: str | None) -> None:
    """Puts the message about a run's end in the outbox, once however many servers see it."""
    with database.write() as connection:
        told = WATCHES.update().where(_untold(run)).values(endings_told=run.resumes + 1)
        if connection.execute(told).rowcount and body is not None:
            connection.execute(NOTICES.insert().values(_notice(f"{run.id}_{run.resumes}", body)))


def post_notice(database: Database, occasion: str, body: str) -> None:
    database.put(NOTICES, _notice(occasion, body))


def claim_notice(database: Database, lease: float) -> Notice | None:
    """A message that is due. No other server takes it for `lease` seconds."""
    due = NOTICES.c.due_at <= Now()
    if not (
        found := database.objects(select(Notice).where(due).order_by(NOTICES.c.due_at).limit(1))
    ):
        return None
    [notice] = found
    unclaimed = NOTICES.c.id == notice.id, NOTICES.c.attempts == notice.attempts
    notice.attempts += 1
    claim = NOTICES.update().where(*unclaimed)
    won = database.change(claim.values(attempts=notice.attempts, due_at=Now() + lease))
    return notice if won else None


def defer_notice(database: Database, notice_id: str, delay: float) -> None:
    database.change(NOTICES.update().where(NOTICES.c.id == notice_id).values(due_at=Now() + delay))


def drop_notice(database: Database, notice_id: str) -> None:
    database.change(NOTICES.delete().where(NOTICES.c.id == notice_id))


def _untold(run: Run) -> ColumnElement[bool]:
    return (WATCHES.c.run_id == run.id) & (WATCHES.c.endings_told <= run.resumes)


def _notice(occasion: str, body: str) -> dict[str, object]:
    """After a restore, an occasion can come again with other news, which needs another id."""
    news = json.loads(body) | {"timestamp": None}
    notice_id = f"msg_{occasion}_{digest(news)[:12]}"
    return {"id": notice_id, "body": body, "attempts": 0, "due_at": Now()}
