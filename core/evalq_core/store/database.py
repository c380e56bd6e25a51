"""Connections and transactions, on SQLite or PostgreSQL."""

import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url, select, text
from sqlalchemy.schema import Table
from sqlalchemy.sql import Executable
from sqlmodel import Session
from sqlmodel.sql.expression import SelectOfScalar

from evalq_core.errors import DatabaseFault, InputError, Unavailable
from evalq_core.settings import address_of
from evalq_core.store.schema.columns import Now, upsert
from evalq_core.store.schema.migrate import is_up_to_date, migrate

Model = TypeVar("Model")

SQLITE_BUSY_SECONDS = 120
# A frozen or cut-off process may hold a run's lock, and loses it after this long.
SILENT_SECONDS = 10
# PostgreSQL's codes for a lost connection, too many connections, and a server going down or up.
_OUTAGE_CODES = ("08", "53300", "57P")
_IS_POOLED = "is_pooled"
_POSTGRESQL_DEFAULTS = {
    "application_name": "evalq",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
}
_END_SILENT_BLOCKERS = text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE (datname, usename, application_name)
            = (current_database(), session_user, current_setting('application_name'))
        AND wait_event IN ('ClientRead', 'ClientWrite')
        AND xact_start < now() - make_interval(secs => :seconds)
        AND state_change < now() - make_interval(secs => :seconds / 5.0)
        AND pid IN (
            SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity
            WHERE wait_event_type = 'Lock'
        )
""")


class Database:
    """A connection pool that threads may share. Opening it brings the schema up to date."""

    def __init__(self, url: str) -> None:
        parsed = _parse(url)
        self.address = address_of(url)
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        # SQLite makes a waiting writer sleep and poll; a lock hands over at once.
        self._one_writer: AbstractContextManager[object] = (
            threading.Lock() if self.is_sqlite else nullcontext()
        )
        if self.is_sqlite:
            path = Path(parsed.database or "").resolve()
            self.lock_folder = path.parent
            self.engine = _sqlite_engine(path)
        else:
            self.lock_folder = Path(tempfile.gettempdir())
            self.engine = _postgresql_engine(parsed)
        with self.read() as connection:
            if is_up_to_date(connection, self.address):
                return
        with self.write() as connection:
            migrate(connection)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A connection for one short read. Long reads go page by page, with none in between."""
        with self._explaining_failures(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._one_writer, self._explaining_failures(), self.engine.begin() as connection:
            if self.is_sqlite:
                # A deferred transaction that reads and then writes fails instead of waiting.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif connection.info[_IS_POOLED]:
                connection.exec_driver_sql(f"SET LOCAL {_silence_limit()}")
            yield connection

    def rows(self, query: Executable) -> Sequence[Any]:
        with self.read() as connection:
            return connection.execute(query).all()

    def scalars(self, query: Executable) -> list[Any]:
        """The first column of each row."""
        return [row[0] for row in self.rows(query)]

    def objects(self, query: SelectOfScalar[Model]) -> list[Model]:
        with self.read() as connection, session_on(connection) as session:
            return list(session.exec(query))

    def change(self, statement: Executable) -> int:
        """Runs one statement in a transaction of its own, and counts the rows that it changed."""
        with self.write() as connection:
            return connection.execute(statement).rowcount

    def put(self, table: Table, row: dict[str, Any], *updated: str) -> None:
        """Inserts a row. If its key is taken, only the `updated` columns change."""
        insert = upsert(self.engine, table).values(row)
        if changes := {name: row[name] for name in updated}:
            self.change(
                insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
            )
        else:
            self.change(insert.on_conflict_do_nothing())

    def now(self) -> float:
        return float(self.scalars(select(Now()))[0])

    def end_silent_blockers(self) -> int:
        """Ends evalq's own sessions that hold up others while they wait for a silent client.

        PostgreSQL times out a client that falls silent between statements, but not within one.
        And a frozen process's other sessions, which were in line, would each get the full time.
        """
        if self.is_sqlite:
            return 0
        with self.read() as connection:
            return len(connection.execute(_END_SILENT_BLOCKERS, {"seconds": SILENT_SECONDS}).all())

    def close(self) -> None:
        self.engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (exc.IntegrityError, exc.DataError):
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise (Unavailable if self._is_away(error) else DatabaseFault)(
                f"The database at {self.address} cannot be used: {cause}. "
                "Check it, and EVALQ_DATABASE_URL."
            ) from None

    def _is_away(self, error: exc.DBAPIError | exc.TimeoutError) -> bool:
        if isinstance(error, exc.TimeoutError) or error.connection_invalidated:
            return True
        # An error with no code did not come from the server.
        code = getattr(error.orig, "sqlstate", None) or "08"
        return not self.is_sqlite and code.startswith(_OUTAGE_CODES)


def session_on(connection: Connection) -> Session:
    """An ORM session whose objects stay readable after the connection has gone. Flush to write."""
    return Session(connection, expire_on_commit=False)


def _parse(url: str) -> URL:
    try:
        parsed = make_url(url)
    except (exc.ArgumentError, ValueError):
        parsed = None
    if parsed and parsed.get_backend_name() in ("postgres", "postgresql"):
        if "@" not in (parsed.host or ""):
            return parsed.set(drivername="postgresql+psycopg")
    elif parsed and parsed.drivername == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed
    raise InputError(
        "EVALQ_DATABASE_URL must look like sqlite:///path/to/evalq.db or "
        "postgresql://USER:PASSWORD@HOST:5432/DATABASE, with special characters in the password "
        "percent-encoded."
    )


def _sqlite_engine(path: Path) -> Engine:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The database's folder {path.parent} cannot be made: {error.strerror}. "
            "Work in another folder, or set EVALQ_DATABASE_URL."
        ) from None
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": SQLITE_BUSY_SECONDS, "isolation_level": None},
        hide_parameters=True,
        max_overflow=40,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        _use_write_ahead_log(connection)
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    # SQLite does not wait for a lock here, and processes may open a new file together.
    deadline = time.monotonic() + SQLITE_BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
        else:
            return


def _silence_limit() -> str:
    return f"idle_in_transaction_session_timeout = '{SILENT_SECONDS}s'"


def _postgresql_engine(url: URL) -> Engine:
    try:
        engine = create_engine(
            url.set(query={**_POSTGRESQL_DEFAULTS, **url.query}),
            hide_parameters=True,
            pool_pre_ping=True,
            pool_size=4,
            max_overflow=6,
        )
    except ImportError:
        raise InputError(
            "PostgreSQL needs the `cluster` extra. From evalq's folder: pip install '.[cluster]'"
        ) from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, record: Any) -> None:
        # A pooler greets its client with a made-up process id. It lends a session for one
        # transaction, so nothing may be left in it: no prepared statement, and no setting.
        (process,) = connection.execute("SELECT pg_backend_pid()").fetchone()
        record.info[_IS_POOLED] = process != connection.info.backend_pid
        if record.info[_IS_POOLED]:
            connection.prepare_threshold = None
        else:
            connection.execute(f"SET {_silence_limit()}")
        connection.commit()

    return engine
