"""Holds keep a run's calls in flight within its money cap and concurrency, across hosts."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, case, func, select

from evalq_core.store.queue.writes import Receipt, Slip
from evalq_core.store.schema.tables import RESERVATIONS

_OF_RUN = RESERVATIONS.c.run_id == bindparam("run")
_RELEASE = RESERVATIONS.delete().where(
    _OF_RUN, RESERVATIONS.c.id.in_(bindparam("ids", expanding=True))
)
_HELD = select(
    func.count(),
    func.count(case((RESERVATIONS.c.on_target, 1))),
    func.coalesce(func.sum(RESERVATIONS.c.amount), 0.0),
).where(_OF_RUN)
_INSERT = RESERVATIONS.insert()


def release(connection: Connection, run_id: str, slips: Sequence[Slip], again: bool) -> None:
    ids = [slip.release for slip in slips if slip.release]
    if again:
        ids += [slip.hold.id for slip in slips if slip.hold]
    if ids:
        connection.execute(_RELEASE, {"run": run_id, "ids": ids})


def grant(
    connection: Connection,
    run_id: str,
    worker_id: str,
    pairs: Sequence[tuple[Slip, Receipt]],
    max_cost: float | None,
    spent: float,
) -> str | None:
    """Grants holds in order and marks the rest as waiting. Returns a reason if the run must pause.

    Near the cap no cautious reservation fits, so calls go one at a time while a likely one does.
    """
    requests = [(slip.hold, receipt) for slip, receipt in pairs if slip.hold]
    if not requests:
        return None
    calls, target_calls, reserved = connection.execute(_HELD, {"run": run_id}).one()
    granted = []
    out_of_money = False
    for hold, receipt in requests:
        if max_cost is not None and spent + reserved + hold.amount > max_cost:
            if not calls and spent + hold.likely > max_cost:
                return (
                    f"The cost cap of ${max_cost:g} was reached, with ${spent:.4g} spent. "
                    "Resume with a higher cap."
                )
            out_of_money |= calls > 0
        receipt.waiting = (
            out_of_money
            or (hold.run_limit is not None and calls >= hold.run_limit)
            or (hold.target_limit is not None and target_calls >= hold.target_limit)
        )
        if not receipt.waiting:
            on_target = hold.target_limit is not None
            calls, target_calls = calls + 1, target_calls + on_target
            reserved += hold.amount
            granted.append({"id": hold.id, "amount": hold.amount, "on_target": on_target})
    if granted:
        whose = {"run_id": run_id, "worker_id": worker_id}
        connection.execute(_INSERT, [whose | hold for hold in granted])
    return None
