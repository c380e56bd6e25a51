"""A worker: Celery's thread pool, the writer, a heartbeat and a sweeper.

The same class serves a laptop and a cluster. Only the broker differs.
"""

import logging
import threading
from collections.abc import Sequence

from evalq_core.errors import Unavailable
from evalq_core.store.database import Database
from evalq_core.store.queue.commit import Committer
from evalq_scheduler.app import App
from evalq_scheduler.broker import Broker
from evalq_scheduler.names import QUEUES, SHARED_QUEUE
from evalq_scheduler.producer import Producer
from evalq_scheduler.sweeper import Sweeper
from evalq_workers.batch_writer import BatchWriter
from evalq_workers.call_context import Shared
from evalq_workers.heartbeat import Heartbeat
from evalq_workers.loaded_runs import LoadedRuns
from evalq_workers.missing_code import MissingCode
from evalq_workers.pool import celery_worker
from evalq_workers.rate_limit.limiter import RateLimiter
from evalq_workers.runner import Runner
from evalq_workers.servers import Servers
from evalq_workers.slots import Slots
from evalq_workers.tasks import register_tasks

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5


def threads_for(concurrency: int) -> int:
    """The pool's size. Spare threads claim tasks ahead, and gather texts for shared requests.

    A task that shares a request holds a thread but no slot, so too few threads leave slots idle.
    """
    return concurrency + min(max(2 * concurrency, 32), 128)


class Worker:
    def __init__(
        self,
        database: Database,
        broker: Broker,
        *,
        concurrency: int,
        lease: float,
        queues: Sequence[str] = QUEUES,
    ) -> None:
        embedded = broker.redis is None
        queues = list(dict.fromkeys([*queues, SHARED_QUEUE]))
        threads = threads_for(concurrency)
        self.stopping = threading.Event()
        self._heartbeat = Heartbeat(
            database,
            embedded=embedded,
            queues=queues,
            slots=concurrency,
            threads=threads,
            lease=lease,
        )
        self.id = self._heartbeat.worker.id
        owner = self.id if embedded else None
        app = App(broker)
        self.producer = Producer(database, app, owner)
        self._runs = LoadedRuns(database, owner)
        committer = Committer(database, self.id, owner)
        self._writer = BatchWriter(committer, self.stopping, self.producer.pause_for)
        shared = Shared(
            self._writer,
            Slots(concurrency),
            RateLimiter(broker.redis),
            self._heartbeat,
            self.stopping,
            Servers(concurrency),
        )
        missing = MissingCode(database, self._heartbeat.worker)
        register_tasks(app, Runner(shared, self._runs, missing), self.producer)
        self._controller = celery_worker(app, self.id, queues, threads, self._announce)
        self._sweeping = threading.Thread(target=self._sweep, name="evalq-sweeper", daemon=True)

    def run(self) -> int:
        """Works until Celery's worker ends and the calls in flight are stored."""
        self._sweeping.start()
        try:
            self._controller.start()
        finally:
            self.stopping.set()
            self._sweeping.join()
            self._runs.close()
            self._writer.close()
            self._heartbeat.leave()
            self.producer.app.close()
        return int(self._controller.exitcode or 0)

    def _announce(self) -> None:
        worker = self._heartbeat.worker
        log.info("ready", extra={"queues": worker.queues, "concurrency": worker.slots})

    def _sweep(self) -> None:
        sweeper = Sweeper(self.producer, SWEEP_SECONDS)
        complaint = None
        while not self.stopping.wait(SWEEP_SECONDS):
            try:
                runs = self._runs.refresh()
                if fault := self._heartbeat.lasting_fault:
                    for run in runs:
                        self.producer.pause_for(run.id, fault)
                sweeper.sweep(runs, trust_heartbeats=self._heartbeat.can_judge_others)
                complaint = None
            except Unavailable as error:
                if complaint != (complaint := str(error)):
                    log.warning("%s", complaint)
            except Exception as error:
                if complaint != (complaint := repr(error)):
                    log.exception("The sweeper failed, and will try again.")
