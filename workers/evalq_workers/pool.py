"""Celery's worker and thread pool, kept apart from any Celery app of the host program's."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

from celery import _state
from celery.concurrency.base import BasePool, apply_target
from celery.worker import WorkController

from evalq_scheduler.app import App
from evalq_scheduler.names import broker_queue

log = logging.getLogger(__name__)


class _Pool(BasePool):  # type: ignore[misc]
    """Celery's thread pool, without the future that it makes for each task and nobody reads."""

    body_can_be_buffer = True
    signal_safe = False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        # One entry for each task that is in line or running.
        self._unfinished: deque[None] = deque()
        self._growing = threading.Lock()
        self._is_stopping = False

    def on_apply(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        callback: Callable[..., Any],
        accept_callback: Callable[..., Any],
        **_: Any,
    ) -> None:
        # Left alone, Celery looks the task up in whichever app is current.
        kwargs = {**kwargs, "app": self.app}
        self._unfinished.append(None)
        self._tasks.put(partial(apply_target, target, args, kwargs, callback, accept_callback))
        with self._growing:
            if len(self._threads) < min(len(self._unfinished), self.limit):
                thread = threading.Thread(target=self._work, name="evalq-task", daemon=True)
                thread.start()
                self._threads.append(thread)

    def on_stop(self) -> None:
        """Drops the tasks in line, and waits for those that are running."""
        self._is_stopping = True
        self._tasks.put(None)
        with self._growing:
            threads = list(self._threads)
        for thread in threads:
            thread.join()

    def _work(self) -> None:
        while (task := self._tasks.get()) and not self._is_stopping:
            try:
                task()
            except BaseException:
                log.debug("Celery could not end a task. The sweeper recovers it.", exc_info=True)
            self._unfinished.pop()
        self._tasks.put(None)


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
