"""Brings a database's schema up to this release's, once, however many processes start together."""

from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, inspect, text

from evalq_core.errors import InputError

if TYPE_CHECKING:
    from alembic.config import Config

    from evalq_core.store.database import Database

VERSION_TABLE = "evalq_version"
_FOLDER = Path(__file__).with_name("migrations")
_ADVISORY_LOCK = 0x6576616C71


def revisions() -> list[str]:
    """Read from the files' names, so that an up-to-date database never imports Alembic."""
    return sorted(path.name[:4] for path in (_FOLDER / "versions").glob("[0-9]*.py"))


def migrate(database: "Database") -> None:
    known = revisions()
    with database.read() as connection:
        current = _current_revision(connection)
    if current == known[-1]:
        return
    if current is not None and current not in known:
        raise InputError(
            f"The database at {database.address} was written by a later release of evalq "
            f"(schema {current}; this one knows up to {known[-1]}). Upgrade evalq."
        )
    from alembic import command

    with database.write() as connection:
        if not database.is_sqlite:
            connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = '5min'"))
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})"))
        command.upgrade(alembic_config(connection), "head")


def alembic_config(connection: Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    return config


def _current_revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))  # type: ignore[no-any-return]
