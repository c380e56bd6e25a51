"""Sends a window of tasks as one Celery chord. Messages carry ids only."""

import secrets

from celery import Signature, chord, group
from kombu.exceptions import OperationalError

from evalq_core.errors import Unavailable
from evalq_core.store.dispatch import Ticket, Window
from evalq_core.store.tables import ANSWER, Run
from evalq_scheduler import names
from evalq_scheduler.app import App


def send_window(app: App, run: Run, window: Window) -> None:
    chord_id = f"{run.id}-{secrets.token_hex(4)}"
    header = group([_part(app, run, chord_id, ticket) for ticket in window.tickets], app=app)
    header.set(task_id=chord_id)
    stamp = {names.QUEUED_AT_HEADER: window.queued_at}
    for part in header.tasks:
        part.options.update(
            queue=names.queue_of(window.lane),
            priority=names.priority_of(run.tasks_total),
            headers=stamp,
        )
    callback = Signature(names.CALLBACK_TASK, kwargs={"run": run.id}, immutable=True, app=app)
    callback.set(priority=names.URGENT, headers=stamp)
    try:
        chord(header, callback, app=app).run(header, callback, (), app, task_id=f"{chord_id}-end")
    except OperationalError as error:
        raise Unavailable(f"The broker did not take the tasks: {error}") from None


def _part(app: App, run: Run, chord_id: str, ticket: Ticket) -> Signature:
    # A worker needs only `run` and `task`. The case and metric are there for Flower and the logs.
    ids = {"run": run.id, "case": ticket.case_id, "task": ticket.task_id}
    if ticket.step != ANSWER:
        ids["metric"] = ticket.step
    return Signature(
        names.GENERATE_TASK if ticket.step == ANSWER else names.SCORE_TASK,
        kwargs=ids,
        options={"task_id": f"{chord_id}-{ticket.task_id}", "kwargsrepr": repr(ids)},
        app=app,
    )
