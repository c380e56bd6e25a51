"""Sends a chunk of tasks as one Celery chord. Messages carry ids only."""

import secrets
from typing import Any

from kombu.exceptions import BatchPublishError, OperationalError

from evalq_core.errors import Unavailable
from evalq_core.store.queue.dispatch import Chunk, QueuedTask
from evalq_core.store.schema.tables import ANSWER, Run
from evalq_scheduler import names
from evalq_scheduler.app import App


def send_chunk(app: App, run: Run, chunk: Chunk) -> None:
    """The messages are those of `celery.chord(header, callback)`, without its deep copies."""
    chord_id = f"{run.id}-{secrets.token_hex(4)}"
    parts = {f"{chord_id}-{task.task_id}": task for task in chunk.tasks}
    stamp = {names.QUEUED_AT_HEADER: chunk.queued_at}
    callback = app.signature(names.CALLBACK_TASK, kwargs={"run": run.id})
    callback.set(priority=names.URGENT, headers=stamp)
    # Made once, as `send_task` spends far longer on making a message than on sending it.
    template = app.amqp.create_task_message(
        chord_id,
        names.SCORE_TASK,
        group_id=chord_id,
        chord=dict(callback),
        root_id=run.id,
        parent_id=chord_id,
        ignore_result=True,
    )
    arguments, _, workflow = template.body
    queue, priority = names.broker_queue(chunk.queue), names.priority_of(run.tasks_total)
    app.broker.open_chord(chord_id, list(parts), chunk.queued_at)
    try:
        with (
            app.producer_or_acquire() as producer,
            producer.connection._reraise_as_library_errors(),
            app.broker.batching(producer),
        ):
            for part_id, task in parts.items():
                ids = _ids(run, task)
                name = names.GENERATE_TASK if task.step == ANSWER else names.SCORE_TASK
                own = {"id": part_id, "task": name, "kwargsrepr": repr(ids)}
                headers = template.headers | stamp | own
                app.broker.publish(producer, queue, priority, headers, (arguments, ids, workflow))
    except (OperationalError, BatchPublishError) as error:
        raise Unavailable(f"The broker did not take the tasks: {error}") from None


def _ids(run: Run, task: QueuedTask) -> dict[str, Any]:
    """A worker needs only `run` and `task`. The case and the metric are there for Flower."""
    metric = {} if task.step == ANSWER else {"metric": task.step}
    return {"run": run.id, "case": task.case_id, **metric, "task": task.task_id}
