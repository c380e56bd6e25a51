"""The server's part of the schema: deploys, schedules, verdicts, the outbox and logouts."""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, Text

from evalq_core.store.schema.columns import JsonText, Label, Serial
from evalq_core.store.schema.tables import Stored, column, run_key, table_of


class Deploy(Stored, table=True):
    """An accepted deploy. It is `waiting` until its runs, the group `group_id`, are stored.

    `identity` and `sequence` are the sender's own id for it, and `problem` says why it has no run.
    """

    __tablename__ = "evalq_deploy"
    __table_args__ = (
        Index("evalq_deploy_by_environment", "benchmark", "environment"),
        Index("evalq_deploy_by_waiting", "waiting"),
    )
    number: int = column(Serial, None, primary_key=True)
    benchmark: str = column(Label)
    environment: str = column(Label)
    commit: str = column(Label)
    identity: str = column(Label)
    sequence: int | None = column(BigInteger, None)
    group_id: str = column(Label)
    deployed_at: float = column(Double)
    received_at: float = column(Double)
    waiting: bool
    superseded: bool
    problem: str | None = column(Label, None)


class Delivery(Stored, table=True):
    """A hook that has been seen, and the deploy that it told of."""

    __tablename__ = "evalq_delivery"
    key: str = column(Label, primary_key=True)
    deploy: int = column(Serial, foreign_key="evalq_deploy.number", ondelete="CASCADE")


class Tick(Stored, table=True):
    """The latest tick of a benchmark's schedule that has been dealt with."""

    __tablename__ = "evalq_tick"
    benchmark: str = column(Label, primary_key=True)
    at: float = column(Double)


class KeptVerdict(Stored, table=True):
    """A complete run's gate. It holds while both runs are in the states that it names.

    A run that the server starts has a row at once, which holds only the baseline of that moment.
    """

    __tablename__ = "evalq_verdict"
    run_id: str = run_key(primary_key=True)
    run_state: str | None = column(Label, None)
    baseline_id: str | None = column(Label, None)
    baseline_state: str | None = column(Label, None)
    verdict: str | None = column(Label, None)
    result: dict[str, Any] | None = column(JsonText, None)


class Watch(Stored, table=True):
    """A run whose endings are announced. Each resume leads to at most one more ending."""

    __tablename__ = "evalq_watch"
    run_id: str = run_key(primary_key=True)
    endings_told: int


class Notice(Stored, table=True):
    """A message in the outbox. Where it goes is a secret, which stays in the environment."""

    __tablename__ = "evalq_notice"
    id: str = column(Label, primary_key=True)
    body: str = column(Text)
    attempts: int
    due_at: float = column(Double)


class Logout(Stored, table=True):
    """A login that has ended. `login` is its cookie without the seal, so it is no secret."""

    __tablename__ = "evalq_logout"
    login: str = column(Label, primary_key=True)
    expires_at: float = column(Double)


DEPLOYS = table_of(Deploy)
DELIVERIES = table_of(Delivery)
TICKS = table_of(Tick)
VERDICTS = table_of(KeptVerdict)
WATCHES = table_of(Watch)
NOTICES = table_of(Notice)
LOGOUTS = table_of(Logout)
