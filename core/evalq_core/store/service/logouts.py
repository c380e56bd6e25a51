"""Ended logins, kept in the database so that every server refuses their cookies."""

from sqlalchemy import select

from evalq_core.store.database import Database
from evalq_core.store.schema.columns import Now
from evalq_core.store.schema.service_tables import LOGOUTS

# A server's clock, which expires cookies, may be behind the database's.
_MARGIN_SECONDS = 24 * 3600


def end_login(database: Database, login: str, expires_at: float) -> None:
    database.change(LOGOUTS.delete().where(LOGOUTS.c.expires_at < Now() - _MARGIN_SECONDS))
    database.put(LOGOUTS, {"login": login, "expires_at": expires_at})


def has_ended(database: Database, login: str) -> bool:
    return bool(database.scalars(select(LOGOUTS.c.login).where(LOGOUTS.c.login == login)))
