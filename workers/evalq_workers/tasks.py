"""The Celery tasks. None raises into its chord: a final failure is an error row."""

import logging
from typing import Any

from celery import Task

from evalq_core.errors import NotFound, Unavailable
from evalq_scheduler.app import App
from evalq_scheduler.names import CALLBACK_TASK, GENERATE_TASK, SCORE_TASK
from evalq_scheduler.producer import Producer
from evalq_workers.runner import Runner

log = logging.getLogger(__name__)


def register_tasks(app: App, runner: Runner, producer: Producer) -> None:
    def work(self: Task, run: str, task: int, **_: Any) -> None:
        # Attempts are counted in the database, where they outlive the message.
        if (delay := runner.run(run, task)) is not None:
            raise self.retry(countdown=delay)

    def advance(run: str, **_: Any) -> None:
        try:
            producer.advance(run, prefer_full=True)
        except (Unavailable, NotFound) as error:
            log.info("The callback is left to the sweeper: %s", error, extra={"run": run})

    options: dict[str, Any] = {"shared": False, "lazy": False, "trail": False}
    for name in (GENERATE_TASK, SCORE_TASK):
        app.task(name=name, bind=True, max_retries=None, **options)(work)
    app.task(name=CALLBACK_TASK, **options)(advance)
