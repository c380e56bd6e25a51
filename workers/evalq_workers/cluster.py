"""A worker process of a cluster: `evalq worker`."""

import logging
import os
import signal
import time
from collections.abc import Sequence
from types import FrameType

from celery.worker import state
from kombu.transport.virtual.base import W_NO_CONSUMERS

from evalq_core.errors import InputError, Unavailable
from evalq_core.settings import DEFAULT_CONCURRENCY, Settings
from evalq_core.store.database import Database
from evalq_scheduler.names import QUEUES
from evalq_scheduler.redis_broker import RedisBroker
from evalq_workers.logs import log_as_json
from evalq_workers.signals import stop_signals
from evalq_workers.worker import Worker

log = logging.getLogger(__name__)

# Servers that start beside the worker get this long to come up.
STARTUP_PATIENCE_SECONDS = 30


def run_worker(
    settings: Settings, concurrency: int | None, queues: Sequence[str], log_level: str
) -> int:
    """Works until SIGTERM or Ctrl-C, finishes the calls in flight, and gives the exit status."""
    if settings.broker_url is None:
        raise InputError(
            "A worker needs a broker: set EVALQ_BROKER_URL to redis://HOST:6379/0. "
            "Without one, `evalq run` does the work itself."
        )
    if unknown := [queue for queue in queues if queue not in QUEUES]:
        raise InputError(f"There is no queue {unknown[0]!r}. Choose from {', '.join(QUEUES)}.")
    context = log_as_json(log_level)
    broker = RedisBroker(settings.broker_url)
    with _connect(settings, broker) as database:
        worker = Worker(
            database,
            broker,
            concurrency=concurrency or DEFAULT_CONCURRENCY,
            lease=settings.lease_seconds,
            queues=queues or QUEUES,
        )
        context["worker"] = worker.id
        # A message that arrives as the worker stops goes back to its queue, which is no fault.
        logging.getLogger("kombu.transport.virtual.base").addFilter(
            lambda record: not (worker.stopping.is_set() and record.msg == W_NO_CONSUMERS)
        )

        def stop(number: int, _: FrameType | None) -> None:
            if worker.stopping.is_set() and number == signal.SIGINT:
                os._exit(130)
            worker.stopping.set()
            state.should_stop = 0

        for number in stop_signals():
            signal.signal(number, stop)
        status = worker.run()
        log.info("stopped")
        return status


def _connect(settings: Settings, broker: RedisBroker) -> Database:
    deadline = time.monotonic() + STARTUP_PATIENCE_SECONDS
    while True:
        try:
            broker.ping()
            return Database(settings.database_url)
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise
            log.warning("%s Trying again.", error)
            time.sleep(2)
