"""Opens the database for one call of the API, and waits for the runs that it starts."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalq.api.printed import PrintedPreference, PrintedRecord
from evalq.engine import Engine
from evalq.workspace import has_database
from evalq_core.analysis.preference import Preference
from evalq_core.analysis.records import record_of
from evalq_core.errors import NotFound
from evalq_core.record import RunRecord
from evalq_core.settings import load_settings
from evalq_core.store.database import Database
from evalq_core.store.runs import Run


@contextmanager
def existing_database() -> Iterator[Database]:
    settings = load_settings()
    if not has_database(settings):
        raise NotFound(f"There are no runs yet in {Path.cwd()}. Start one with `run()`.")
    with Database(settings.database_url) as database:
        yield database


def finish(engine: Engine, runs: list[Run]) -> list[RunRecord]:
    """Waits for runs. One that cannot be trusted was paid for, so it comes with a warning."""
    finished = engine.finish(runs, lambda going: _warn_of_missing_workers(engine, going))
    records = [printed_record(engine.database, run) for run in finished]
    for record in records:
        if not record.trustworthy:
            why = " ".join([*record.problems, record.reason or ""]).strip()
            warnings.warn(f"Run {record.id} cannot be trusted. {why}", stacklevel=3)
    return records


def printed_record(database: Database, run: Run) -> RunRecord:
    record = record_of(database, run)
    return (PrintedPreference if isinstance(record, Preference) else PrintedRecord)(**dict(record))


def _warn_of_missing_workers(engine: Engine, runs: list[Run]) -> None:
    if unserved := engine.newly_unserved(runs):
        warnings.warn(
            f"No worker is listening on {', '.join(unserved)}. "
            "The run waits for one: start `evalq worker`.",
            stacklevel=1,
        )
