"""Celery's worker and thread pool, kept apart from any Celery app of the host program's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from celery import _state
from celery.concurrency.thread import TaskPool
from celery.worker import WorkController

from evalq_scheduler.app import App
from evalq_scheduler.names import broker_queue


class _Pool(TaskPool):  # type: ignore[misc]
    def on_apply(self, target: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # Left alone, Celery looks the task up in whichever app is current.
        return super().on_apply(partial(target, app=self.app), *args, **options)


def celery_worker(
    app: App, name: str, queues: Sequence[str], threads: int, on_ready: Callable[[], None]
) -> WorkController:
    in_cluster = app.broker.redis is not None
    app.conf.worker_enable_remote_control = in_cluster
    joins_would_block = _state.task_join_will_block()
    controller: WorkController = app.WorkController(
        hostname=f"evalq@{name}",
        pool_cls=_Pool,
        concurrency=threads,
        queues=[broker_queue(queue) for queue in queues],
        ready_callback=lambda _: on_ready(),
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=not in_cluster,
    )
    # Making a pool sets this for the whole process, and the host's `result.get()` would raise.
    _state._set_task_join_will_block(joins_would_block)
    return controller
