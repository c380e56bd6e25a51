"""The runs whose endings are announced, and the messages that wait to be sent."""

import json

from sqlmodel import select

from evalq_core.jsontext import digest
from evalq_core.store.database import Database, session_on
from evalq_core.store.schema.columns import Now, upsert
from evalq_core.store.schema.service_tables import NOTICES, WATCHES, Notice
from evalq_core.store.schema.tables import RUNS, Run

_BATCH = 50


def watch_run(database: Database, run_id: str) -> None:
    with database.write() as connection:
        row = upsert(connection, WATCHES).values(run_id=run_id, endings_told=0)
        connection.execute(row.on_conflict_do_nothing())


def untold_endings(database: Database) -> list[Run]:
    query = (
        select(Run)
        .join(WATCHES, WATCHES.c.run_id == RUNS.c.id)
        .where(RUNS.c.status.in_(("complete", "paused")), WATCHES.c.endings_told <= RUNS.c.resumes)
        .order_by(RUNS.c.number)
        .limit(_BATCH)
    )
    with database.read() as connection, session_on(connection) as session:
        return list(session.exec(query))


def tell_ending(database: Database, run: Run, body: str | None) -> None:
    """Puts the message about a run's end in the outbox, once however many servers see it."""
    untold = WATCHES.c.run_id == run.id, WATCHES.c.endings_told <= run.resumes
    with database.write() as connection:
        told = WATCHES.update().where(*untold).values(endings_told=run.resumes + 1)
        if connection.execute(told).rowcount and body is not None:
            notice_id = _id_of(f"{run.id}_{run.resumes}", body)
            connection.execute(
                NOTICES.insert().values(id=notice_id, body=body, attempts=0, due_at=Now())
            )


def post_notice(database: Database, occasion: str, body: str) -> None:
    notice_id = _id_of(occasion, body)
    with database.write() as connection:
        row = upsert(connection, NOTICES).values(id=notice_id, body=body, attempts=0, due_at=Now())
        connection.execute(row.on_conflict_do_nothing())


def claim_notice(database: Database, lease: float) -> Notice | None:
    """A message that is due. No other server takes it for `lease` seconds."""
    due = NOTICES.c.due_at <= Now()
    with database.read() as connection, session_on(connection) as session:
        notice = session.exec(select(Notice).where(due).order_by(NOTICES.c.due_at).limit(1)).first()
    if notice is None:
        return None
    unclaimed = NOTICES.c.id == notice.id, NOTICES.c.attempts == notice.attempts
    notice.attempts += 1
    claim = NOTICES.update().where(*unclaimed)
    with database.write() as connection:
        won = connection.execute(claim.values(attempts=notice.attempts, due_at=Now() + lease))
        return notice if won.rowcount else None


def defer_notice(database: Database, notice_id: str, delay: float) -> None:
    with database.write() as connection:
        connection.execute(
            NOTICES.update().where(NOTICES.c.id == notice_id).values(due_at=Now() + delay)
        )


def drop_notice(database: Database, notice_id: str) -> None:
    with database.write() as connection:
        connection.execute(NOTICES.delete().where(NOTICES.c.id == notice_id))


def _id_of(occasion: str, body: str) -> str:
    """After a restore, an occasion can come again with other news, which needs another id."""
    news = json.loads(body) | {"timestamp": None}
    return f"msg_{occasion}_{digest(news)[:12]}"
