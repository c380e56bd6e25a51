"""The few columns of a run's tasks that statistics need, several times quicker than whole rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, or_, select

from evalq_core.store.database import Database
from evalq_core.store.schema.tables import ANSWER, TASKS, Run

_PAGE = 20_000
_Row = Row[*tuple[Any, ...]]


def score_pages(database: Database, run: Run, metric: str) -> Iterator[Sequence[_Row]]:
    """The position and value of each scored repeat."""
    return _pages(database, run, metric, TASKS.c.value.is_not(None), "value")


def unscored_rows(database: Database, run: Run, metric: str) -> Iterator[_Row]:
    """The position, status and cause of each repeat that was skipped or failed."""
    ended = or_(TASKS.c.status == "skipped", TASKS.c.status == "error")
    for page in _pages(database, run, metric, ended, "status", "cause"):
        yield from page


def part_rows(database: Database, run: Run, metric: str) -> Iterator[_Row]:
    """The position and parts of each repeat that has any."""
    for page in _pages(database, run, metric, TASKS.c.parts.is_not(None), "parts"):
        yield from page


def troubled_answers(database: Database, run: Run) -> Iterator[_Row]:
    """The position and status of each answer that failed at least once."""
    troubled = or_(TASKS.c.status == "error", TASKS.c.failed_before)
    for page in _pages(database, run, ANSWER, troubled, "status"):
        yield from page


def _pages(
    database: Database, run: Run, step: str, wanted: ColumnElement[bool], *columns: str
) -> Iterator[Sequence[_Row]]:
    query = (
        select(TASKS.c.position, *(TASKS.c[name] for name in columns))
        .where(TASKS.c.run_id == run.id, TASKS.c.step == step, wanted)
        .order_by(TASKS.c.position, TASKS.c.repeat)
    )
    size = max(1, _PAGE // run.config.repeats)
    for start in range(0, run.cases, size):
        within = TASKS.c.position.between(start, start + size - 1)
        with database.read() as connection:
            rows = connection.execute(query.where(within)).all()
        yield rows
