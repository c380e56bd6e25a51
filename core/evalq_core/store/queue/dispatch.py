"""Picks the tasks that go to the broker next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, and_, bindparam, func, select

from evalq_core.store.database import Database
from evalq_core.store.queue.transitions import SUSPECT_LOSSES
from evalq_core.store.schema.columns import Now
from evalq_core.store.schema.tables import ACTIVE, CASES, RUNS, TASKS


class DispatchLimit(NamedTuple):
    """For one queue of a run: the tasks in a chunk, and how many chunks' worth may be out."""

    size: int
    chunks: int


class QueuedTask(NamedTuple):
    task_id: int
    step: str
    case_id: str


@dataclass(frozen=True, slots=True)
class Chunk:
    queue: str
    queued_at: float
    tasks: list[QueuedTask]


_LOCK = (
    select(RUNS.c.status, RUNS.c.owner, RUNS.c.dataset_id, Now().label("now"))
    .where(RUNS.c.id == bindparam("run"))
    .with_for_update(key_share=True)
)
_OF_RUN = TASKS.c.run_id == bindparam("run")
_OUT = (
    select(TASKS.c.queue, func.count(), func.max(TASKS.c.losses))
    .add_columns(func.count().filter(TASKS.c.status == "queued").label("unclaimed"))
    .where(_OF_RUN, TASKS.c.status.in_(("queued", "running")))
    .group_by(TASKS.c.queue)
)
_next = (
    select(TASKS.c.id, TASKS.c.step, TASKS.c.position)
    .where(_OF_RUN, TASKS.c.status == bindparam("status"), TASKS.c.queue == bindparam("queue"))
    .order_by(TASKS.c.position)
    .limit(bindparam("count"))
    .subquery()
)
_case_id = select(CASES.c.id).where(
    and_(CASES.c.dataset_id == bindparam("dataset"), CASES.c.position == _next.c.position)
)
_NEXT = select(_next.c.id, _next.c.step, _case_id.scalar_subquery()).order_by(_next.c.position)
_QUEUE = (
    TASKS.update()
    .where(TASKS.c.id.in_(bindparam("tasks", expanding=True)))
    .values(status="queued", queued_at=bindparam("now"))
)


def open_chunks(
    database: Database,
    run_id: str,
    owner: str | None,
    limits: Mapping[str, DispatchLimit],
    prefer_full: bool = False,
) -> list[Chunk]:
    """Marks as queued the ready tasks that each queue has room for. The caller sends them.

    With `prefer_full`, tasks too few for a chunk wait for the next sweep while workers have a
    backlog. Otherwise each small chunk's callback would soon open another as small.
    """
    with database.write() as connection:
        run = connection.execute(_LOCK, {"run": run_id}).first()
        if run is None or run.status not in ACTIVE or run.owner != owner:
            return []
        queues = connection.execute(_OUT, {"run": run_id}).all()
        out = {queue: count for queue, count, *_ in queues}
        backlog = sum(row.unclaimed for row in queues) if prefer_full else 0
        suspect_is_out = any(losses >= SUSPECT_LOSSES for _, _, losses, _ in queues)
        chunks = []
        for queue, limit in limits.items():
            where = {"run": run_id, "dataset": run.dataset_id, "queue": queue}
            room = (limit.size * limit.chunks - out.get(queue, 0)) // limit.size * limit.size
            tasks = _tasks(connection, where, "ready", room)
            if backlog >= limit.size:
                del tasks[len(tasks) // limit.size * limit.size :]
            # One suspect at a time, so that a case that kills its worker takes no other with it.
            if not suspect_is_out and (suspect := _tasks(connection, where, "suspect", 1)):
                chunks.append(Chunk(queue, run.now, suspect))
                suspect_is_out = True
            chunks += [
                Chunk(queue, run.now, tasks[start : start + limit.size])
                for start in range(0, len(tasks), limit.size)
            ]
        if chunks:
            task_ids = [task.task_id for chunk in chunks for task in chunk.tasks]
            connection.execute(_QUEUE, {"tasks": task_ids, "now": run.now})
    return chunks


def _tasks(
    connection: Connection, where: dict[str, str], status: str, count: int
) -> list[QueuedTask]:
    if count <= 0:
        return []
    rows = connection.execute(_NEXT, {**where, "status": status, "count": count}).all()
    return [QueuedTask._make(row) for row in rows]
