"""Gates that have been worked out, kept because a large run's takes seconds."""

from typing import Any, NamedTuple

from sqlalchemy import select

from evalq_core.store.database import Database
from evalq_core.store.schema.service_tables import VERDICTS


class Kept(NamedTuple):
    run_state: str | None = None
    baseline_id: str | None = None
    baseline_state: str | None = None
    verdict: str | None = None


def kept_verdict(database: Database, run_id: str) -> Kept | None:
    query = select(*(VERDICTS.c[name] for name in Kept._fields)).where(VERDICTS.c.run_id == run_id)
    return next(map(Kept._make, database.rows(query)), None)


def kept_result(database: Database, run_id: str, kept: Kept) -> dict[str, Any] | None:
    """The stored gate result, or None if it has been replaced since `kept` was read."""
    unchanged = (VERDICTS.c[name] == value for name, value in kept._asdict().items())
    query = select(VERDICTS.c.result).where(VERDICTS.c.run_id == run_id, *unchanged)
    return next(iter(database.scalars(query)), None)


def keep_verdict(database: Database, run_id: str, kept: Kept, result: dict[str, Any]) -> None:
    values = kept._asdict() | {"result": result}
    database.put(VERDICTS, {"run_id": run_id, **values}, *values)


def note_baseline(database: Database, run_id: str, baseline_id: str) -> None:
    """Records a run's baseline, so that it still has one if it is pinned before it is gated."""
    database.put(VERDICTS, {"run_id": run_id, "baseline_id": baseline_id})
