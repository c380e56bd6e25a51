"""Opens an engine or a database for one call of the API, so that nothing is left running."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evalq.api.printed import PrintedRecord
from evalq.engine import Engine
from evalq.workspace import has_database, keep_out_of_git
from evalq_core.analysis.records import record_of
from evalq_core.errors import NotFound, Unavailable
from evalq_core.record import RunRecord
from evalq_core.settings import load_settings
from evalq_core.store.database import Database
from evalq_core.store.runs import Run

_WORKER_CHECK_SECONDS = 2.0


@contextmanager
def new_engine() -> Iterator[Engine]:
    settings = load_settings()
    with Engine(settings) as engine:
        keep_out_of_git(settings)
        yield engine


@contextmanager
def existing_database() -> Iterator[Database]:
    settings = load_settings()
    if not has_database(settings):
        raise NotFound(f"There are no runs yet in {Path.cwd()}. Start one with `run()`.")
    with Database(settings.database_url) as database:
        yield database


def finish(engine: Engine, runs: list[Run]) -> list[RunRecord]:
    """Waits for runs. One that cannot be trusted was paid for, so it comes with a warning."""
    finished = engine.finish(runs, _lookout(engine))
    records = [printed_record(engine.database, run) for run in finished]
    for record in records:
        if not record.trustworthy:
            why = " ".join([*record.problems, record.reason or ""]).strip()
            warnings.warn(f"Run {record.id} cannot be trusted. {why}", stacklevel=3)
    return records


def printed_record(database: Database, run: Run) -> RunRecord:
    return PrintedRecord(**dict(record_of(database, run)))


def _lookout(engine: Engine) -> Callable[[list[Run]], None]:
    checked_at = time.monotonic()
    warned: set[str] = set()

    def warn_of_missing_workers(runs: list[Run]) -> None:
        nonlocal checked_at
        if engine.is_embedded or time.monotonic() - checked_at < _WORKER_CHECK_SECONDS:
            return
        checked_at = time.monotonic()
        with suppress(Unavailable):
            unserved = set(engine.unserved_queues(runs))
            if unserved - warned:
                warned.update(unserved)
                warnings.warn(
                    f"No worker is listening on {', '.join(sorted(unserved))}. "
                    "The run waits for one: start `evalq worker`.",
                    stacklevel=1,
                )

    return warn_of_missing_workers
