"""Which workers are alive. A task's lease lasts as long as the worker that claimed it."""

import socket
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select as select_columns
from sqlmodel import select

from evalq_core.store.database import Database, session_on
from evalq_core.store.schema.columns import Now
from evalq_core.store.schema.tables import WORKERS, StoredWorker

_FORGOTTEN_AFTER_SECONDS = 3600


def beat(database: Database, worker: StoredWorker) -> None:
    database.put(WORKERS, worker.model_dump() | {"seen_at": Now()}, "seen_at", "lacks")


def retire(database: Database, worker_id: str) -> None:
    long_gone = WORKERS.c.seen_at < Now() - _FORGOTTEN_AFTER_SECONDS
    with database.write() as connection, session_on(connection) as session:
        forgotten = session.exec(select(StoredWorker).where(long_gone)).all()
        connection.execute(WORKERS.delete().where((WORKERS.c.id == worker_id) | long_gone))
    for worker in filter(_has_died, forgotten):
        with suppress(OSError):
            Path(worker.lock_path).unlink()


def live_workers(database: Database, *, trust_heartbeats: bool = True) -> list[StoredWorker]:
    """The workers whose heartbeat is fresh, less those on this machine that have died.

    After a database outage every heartbeat is old, so `trust_heartbeats` can set them aside.
    """
    with database.read() as connection, session_on(connection) as session:
        now = connection.execute(select_columns(Now())).scalar_one()
        workers = session.exec(select(StoredWorker).order_by(WORKERS.c.id)).all()
    return [
        worker
        for worker in workers
        if not (trust_heartbeats and worker.seen_at < now - worker.lease) and not _has_died(worker)
    ]


def _has_died(worker: StoredWorker) -> bool:
    """A worker holds a file lock, which the system frees the moment that its process ends."""
    if worker.host != socket.gethostname():
        return False
    from filelock import FileLock

    try:
        if not Path(worker.lock_path).exists():
            return False
        with FileLock(worker.lock_path, blocking=False):
            return True
    except OSError:
        return False
