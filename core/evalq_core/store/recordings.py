"""A dataset's recordings, and the finished answers that a run without a target makes of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, cast

from sqlalchemy import Connection, Text, case, false, func, literal, null, select, true

from evalq_core.cases.case import Case, Recording
from evalq_core.store.database import Database
from evalq_core.store.paging import Read, among
from evalq_core.store.schema.search import search_text
from evalq_core.store.schema.tables import ANSWER, CHARGES, NOT_RECORDED, RECORDINGS, TASKS, Run

_PLAIN = ("changes", "latency", "cost", "is_example")
_TRANSCRIPT = ("messages", "documents")


def recording_rows(dataset_id: str, position: int, recorded: Case) -> Iterator[dict[str, Any]]:
    for repeat, recording in enumerate(recorded.recordings or ()):
        output = recording.get("changes", {}).get("output", recorded.output)
        yield {
            "dataset_id": dataset_id,
            "position": position,
            "repeat": repeat,
            "output": output,
            "search_output": search_text(output),
            "transcript": {k: v for k, v in recording.items() if k in _TRANSCRIPT} or None,
            **{name: recording.get(name) for name in _PLAIN},
        }


def recordings_read(dataset_id: str, *names: str) -> Read:
    """The query for a position, a repeat, and some columns or else all that make a recording."""
    columns = (RECORDINGS.c[n] for n in ("position", "repeat", *(names or (*_PLAIN, "transcript"))))
    return select(*columns).where(RECORDINGS.c.dataset_id == dataset_id), RECORDINGS.c.position


def recordings_at(
    database: Database, dataset_id: str, positions: Sequence[int]
) -> dict[int, list[Recording]]:
    query, at = recordings_read(dataset_id)
    found = defaultdict(list)
    for row in database.rows(query.where(among(at, positions)).order_by(at, "repeat")):
        plain = {name: value for name in _PLAIN if (value := getattr(row, name)) is not None}
        found[row.position].append(cast(Recording, plain | (row.transcript or {})))
    return found


def count_repeats(database: Database, dataset_id: str) -> int:
    """Every case has as many recordings as the first."""
    first = RECORDINGS.c.dataset_id == dataset_id, RECORDINGS.c.position == 0
    return int(database.scalars(select(func.count()).where(*first))[0])


def insert_recorded_answers(connection: Connection, run: Run) -> None:
    """Gives the run its answers, with their cost as one that was paid before it."""
    of_dataset = RECORDINGS.c.dataset_id == run.dataset_id
    priced = of_dataset, RECORDINGS.c.cost.is_not(None)
    has_costs = connection.scalar(select(RECORDINGS.c.position).where(*priced).limit(1)) is not None
    missing = RECORDINGS.c.output.is_(None)
    for repeat in range(run.config.repeats):
        values = {
            "run_id": literal(run.id),
            "step": literal(ANSWER),
            "position": RECORDINGS.c.position,
            "repeat": literal(repeat),
            "queue": literal("generate"),
            "status": case((missing, "error"), else_="answered"),
            "cause": case((missing, "target"), else_=null()),
            "reason": case((missing, NOT_RECORDED), else_=null()),
            "unmetered": RECORDINGS.c.cost.is_(None) & ~missing if has_costs else false(),
            **{name: RECORDINGS.c[name] for name in ("output", "search_output", "latency")},
        }
        this_repeat = RECORDINGS.c.repeat == repeat % run.config.recorded_repeats
        rows = select(*values.values()).where(of_dataset, this_repeat)
        connection.execute(TASKS.insert().from_select(list(values), rows))
        charge = {
            "run_id": literal(run.id),
            "id": literal(f"recorded-{repeat}-") + RECORDINGS.c.position.cast(Text),
            "step": literal(ANSWER),
            "model": literal("recorded"),
            "cost": RECORDINGS.c.cost,
            "inherited": true(),
        }
        rows = select(*charge.values()).where(*priced, this_repeat)
        connection.execute(CHARGES.insert().from_select(list(charge), rows))
