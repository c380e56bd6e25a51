"""Group commit: many tasks' claims, charges and results in one transaction.

Statements are built once, as building one costs more than running it.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, select

from evalq_core.store.database import Database
from evalq_core.store.queue import reservations, transitions
from evalq_core.store.queue.notes import add_notes, add_servers
from evalq_core.store.queue.writes import Receipt, Slip
from evalq_core.store.records import TOKEN_KINDS, refresh_cost
from evalq_core.store.schema.columns import AnyRow, Now, upsert
from evalq_core.store.schema.tables import ACTIVE, CACHE, CHARGES, RUNS

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())

_LOCK_RUNS = (
    select(RUNS.c.id, RUNS.c.status, RUNS.c.owner, RUNS.c.resumes)
    .add_columns(RUNS.c.max_cost, RUNS.c.spent, RUNS.c.presumed)
    .where(RUNS.c.id.in_(bindparam("ids", expanding=True)))
    .order_by(RUNS.c.id)
    .with_for_update(key_share=True)
)
_THIS_RUN = RUNS.c.id == bindparam("run")
_COUNTERS = "tasks_done", "tasks_failed", "spent", "presumed", "calls", "refusals", "unpriced_calls"
_COUNT = (
    RUNS.update()
    .where(_THIS_RUN)
    .values({name: RUNS.c[name] + bindparam(f"add_{name}") for name in _COUNTERS})
)
_SET_STATUS = RUNS.update().where(_THIS_RUN).values(status=bindparam("to"), reason=bindparam("why"))
_RECALL = select(CACHE.c.key, CACHE.c.value).where(
    CACHE.c.key.in_(bindparam("keys", expanding=True))
)
_CHARGE = CHARGES.insert()


@dataclass(frozen=True, slots=True)
class Committer:
    """One worker's way into the database. `owner` is its id if it is embedded, and else None."""

    database: Database
    worker_id: str
    owner: str | None

    def commit(self, slips: Sequence[Slip], *, again: bool = False) -> list[Receipt]:
        """`again` says that an earlier try failed, and may have been committed all the same."""
        receipts = [Receipt() for _ in slips]
        by_run: dict[str, list[tuple[Slip, Receipt]]] = defaultdict(list)
        for slip, receipt in zip(slips, receipts, strict=True):
            by_run[slip.run_id].append((slip, receipt))
        with self.database.write() as connection:
            for run in connection.execute(_LOCK_RUNS, {"ids": list(by_run)}).all():
                self._apply(connection, run, by_run[run.id], again)
            _use_cache(connection, slips, receipts)
        return receipts

    def _apply(
        self,
        connection: Connection,
        run: AnyRow,
        pairs: list[tuple[Slip, Receipt]],
        again: bool,
    ) -> None:
        slips = [slip for slip, _ in pairs]
        spent = self._settle(connection, run, slips, again)
        add_notes(connection, run.id, [note for slip in slips for note in slip.notes])
        add_servers(connection, run.id, slips)
        reservations.release(connection, run.id, slips, again)
        if run.status not in ACTIVE or run.owner != self.owner:
            return
        pause = next((slip.pause for slip in slips if slip.pause), None) or reservations.grant(
            connection,
            run.id,
            self.worker_id,
            pairs,
            run.max_cost,
            run.spent + run.presumed + spent,
        )
        if pause:
            connection.execute(_SET_STATUS, {"run": run.id, "to": "paused", "why": pause})
            # A task that asks for a pause logs its own cause.
            if not any(slip.pause for slip in slips):
                log.warning("paused the run", extra={"run": run.id, "cause": "max_cost"})
            return
        wanted = [slip.claim for slip in slips if slip.claim is not None]
        claimed = transitions.claim(connection, self.worker_id, wanted) if wanted else {}
        if claimed and run.status == "queued":
            connection.execute(_SET_STATUS, {"run": run.id, "to": "running", "why": None})
        for slip, receipt in pairs:
            receipt.active, receipt.resumes = True, run.resumes
            receipt.claimed = None if slip.claim is None else claimed.get(slip.claim)

    def _settle(self, connection: Connection, run: AnyRow, slips: list[Slip], again: bool) -> float:
        """Stores results and charges, even for a stopped run: they were paid for."""
        done, failed = transitions.finish(connection, run.id, self.worker_id, slips)
        costs = _record_charges(connection, run.id, slips, again)
        spent = sum(cost for cost in costs if cost is not None)
        presumed = sum(slip.presumed for slip in slips)
        added = {
            "add_tasks_done": done,
            "add_tasks_failed": failed,
            "add_spent": spent,
            "add_presumed": presumed,
            "add_calls": sum(slip.calls for slip in slips),
            "add_refusals": sum(slip.refusals for slip in slips),
            "add_unpriced_calls": costs.count(None),
        }
        if any(added.values()):
            connection.execute(_COUNT, {"run": run.id, **added})
        if costs and run.status == "complete":
            refresh_cost(connection, run.id)
        return spent + presumed


def _record_charges(
    connection: Connection, run_id: str, slips: list[Slip], again: bool
) -> list[float | None]:
    rows = {
        charge_id: {
            "run_id": run_id,
            "id": charge_id,
            "step": slip.task.step,
            "model": charge.model,
            "cost": charge.cost,
            "inherited": False,
            **{kind: getattr(charge.usage, kind) for kind in TOKEN_KINDS},
        }
        for slip in slips
        if slip.task is not None
        for charge_id, charge in slip.charges.items()
    }
    if rows and again:
        stored = select(CHARGES.c.id).where(CHARGES.c.run_id == run_id, CHARGES.c.id.in_(rows))
        for charge_id in connection.scalars(stored):
            del rows[charge_id]
    if rows:
        connection.execute(_CHARGE, list(rows.values()))
    return [row["cost"] for row in rows.values()]


def _use_cache(connection: Connection, slips: Sequence[Slip], receipts: list[Receipt]) -> None:
    entries = {key: value for slip in slips for key, value in slip.cache.items()}
    if entries:
        # In order, so that two workers storing the same entries cannot deadlock.
        connection.execute(
            upsert(connection, CACHE).values(created_at=Now()).on_conflict_do_nothing(),
            [{"key": key, "value": entries[key]} for key in sorted(entries)],
        )
    keys = [key for slip in slips for key in slip.recall]
    found: dict[str, bytes] = {}
    for start in range(0, len(keys), 5000):
        found.update(connection.execute(_RECALL, {"keys": keys[start : start + 5000]}).all())
    for slip, receipt in zip(slips, receipts, strict=True):
        receipt.cached = {key: found[key] for key in slip.recall if key in found}
