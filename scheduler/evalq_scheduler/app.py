"""The Celery app. It takes nothing from, and changes nothing in, an app of the host program's."""

import logging
import threading
from collections import defaultdict, deque
from functools import cached_property
from typing import Any

from celery import Celery
from celery.backends.base import BaseBackend
from celery.loaders.app import AppLoader
from kombu import Connection, Queue
from kombu.exceptions import OperationalError
from kombu.pools import ProducerPool

from evalq_core.errors import Unavailable
from evalq_scheduler.broker import Broker
from evalq_scheduler.names import QUEUES, SHARED_QUEUE, broker_queue

log = logging.getLogger(__name__)

_PUBLISHERS = 8
_CONFIGURATION = {
    "task_queues": [
        Queue(broker_queue(queue), routing_key=broker_queue(queue)) for queue in QUEUES
    ],
    "task_default_queue": broker_queue(SHARED_QUEUE),
    "task_acks_late": True,
    "task_ignore_result": True,
    "accept_content": ["json"],
    "worker_prefetch_multiplier": 1,
    "worker_enable_prefetch_count_reduction": False,
    "worker_cancel_long_running_tasks_on_connection_loss": False,
    "worker_disable_rate_limits": True,
    "worker_timer_precision": 0.05,
    "broker_connection_retry_on_startup": True,
    "broker_connection_max_retries": None,
    "broker_channel_error_retry": True,
    "control_exchange": "evalq",
    "event_exchange": "evalq.events",
    "event_queue_prefix": "evalq.events",
}


class App(Celery):  # type: ignore[misc]
    """The Celery app. The broker makes its connections, so Flower is shown no password."""

    def __init__(self, broker: Broker) -> None:
        super().__init__(
            "evalq",
            loader=_NoConfigurationModule,
            set_as_current=False,
            fixups=[],
            strict_typing=False,
            changes=dict(_CONFIGURATION),
        )
        self.broker = broker

    def connection_for_read(self, *_: Any, **__: Any) -> Connection:
        return self.broker.connection()

    connection = connection_for_write = connection_for_read

    def _get_backend(self) -> BaseBackend:
        # Celery would first read the entry points of every installed package.
        return _ChordBackend(self)

    # Celery's own pools are global to the process.
    @cached_property
    def pool(self) -> Any:
        return self.broker.connection().Pool(_PUBLISHERS)

    @cached_property
    def producer_pool(self) -> Any:
        return ProducerPool(self.pool, limit=_PUBLISHERS)

    def close(self) -> None:
        self.pool.force_close_all()
        super().close()


class _NoConfigurationModule(AppLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> dict[str, Any]:
        return {}


class _ChordBackend(BaseBackend):  # type: ignore[misc]
    """Counts a chord's parts and stores no results, which are in the database."""

    def __init__(self, app: App, url: str | None = None, **options: Any) -> None:
        super().__init__(app, **options)
        self.broker = app.broker
        self.thread_safe = True
        self._ended: deque[Any] = deque()
        self._counting = threading.Lock()

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        # Tasks end in bursts, and whichever is already counting takes the others' parts along.
        self._ended.append(request)
        while self._ended and self._counting.acquire(blocking=False):
            try:
                self._count([self._ended.popleft() for _ in range(len(self._ended))])
            except (Unavailable, OperationalError):
                log.debug("A chord's callback was not sent. The sweeper stands in for it.")
            finally:
                self._counting.release()

    def _count(self, requests: list[Any]) -> None:
        by_chord: dict[str, list[Any]] = defaultdict(list)
        for request in requests:
            by_chord[request.group].append(request)
        for chord_id, parts in by_chord.items():
            if self.broker.close_parts(chord_id, [part.id for part in parts]):
                self.app.signature(parts[0].chord).delay()

    def store_result(self, *_: Any, **__: Any) -> None:
        """Stores nothing, as nothing reads a result from the broker."""

    def _get_task_meta_for(self, task_id: str) -> dict[str, Any]:
        return {"status": "PENDING", "result": None}
