"""Reservations keep a run's calls in flight within its money cap and concurrency, across hosts."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, case, func, select

from evalq_core.store.queue.writes import Denied, Reserve, Save, Write
from evalq_core.store.schema.columns import AnyRow
from evalq_core.store.schema.tables import RESERVATIONS

_OF_RUN = RESERVATIONS.c.run_id == bindparam("run")
_RELEASE = RESERVATIONS.delete().where(
    _OF_RUN, RESERVATIONS.c.id.in_(bindparam("ids", expanding=True))
)
_RESERVED = select(
    func.count(),
    func.count(case((RESERVATIONS.c.on_target, 1))),
    func.coalesce(func.sum(RESERVATIONS.c.amount), 0.0),
).where(_OF_RUN)
_INSERT = RESERVATIONS.insert()


class CapReached(Exception):
    """No call is in flight, and not even one more fits under the run's money cap."""


def release(
    connection: Connection, run_id: str, saves: Sequence[Save], repeated: Sequence[Reserve]
) -> None:
    """Frees the reservations of saved calls, and any that `repeated` got at an earlier try."""
    ids = [save.spending.reservation for save in saves if save.spending.reservation]
    ids += [request.id for request in repeated]
    if ids:
        connection.execute(_RELEASE, {"run": run_id, "ids": ids})


def grant(
    connection: Connection, run: AnyRow, worker_id: str, requests: Sequence[Reserve], spent: float
) -> dict[Write[Any], Any]:
    """Grants reservations in order, and gives each request's result. Raises CapReached.

    Near the cap no cautious reservation fits, so calls go one at a time while a likely one does.
    """
    if not requests:
        return {}
    calls, target_calls, reserved = connection.execute(_RESERVED, {"run": run.id}).one()
    results: dict[Write[Any], Any] = dict.fromkeys(requests, Denied.NO_ROOM)
    granted = []
    for request in requests:
        if run.max_cost is not None and spent + reserved + request.amount > run.max_cost:
            if calls:
                break
            if spent + request.likely > run.max_cost:
                raise CapReached(
                    f"The cost cap of ${run.max_cost:g} was reached, with ${spent:.4g} spent. "
                    "Resume with a higher cap."
                )
        if (request.run_limit is None or calls < request.run_limit) and (
            request.target_limit is None or target_calls < request.target_limit
        ):
            on_target = request.target_limit is not None
            calls, target_calls = calls + 1, target_calls + on_target
            reserved += request.amount
            results[request] = request
            granted.append({"id": request.id, "amount": request.amount, "on_target": on_target})
    if granted:
        whose = {"run_id": run.id, "worker_id": worker_id}
        connection.execute(_INSERT, [whose | row for row in granted])
    return results
