"""Frozen datasets: workers read cases from here, and need no shared files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from sqlalchemy import select

from evalq_core.cases.case import Case
from evalq_core.jsontext import digest
from evalq_core.store.database import Database, session_on
from evalq_core.store.paging import PAGE, among, batches, pages, spans
from evalq_core.store.recordings import (
    count_repeats,
    recording_rows,
    recordings_at,
    recordings_read,
)
from evalq_core.store.schema.columns import AnyRow, Now, upsert
from evalq_core.store.schema.search import case_search_columns
from evalq_core.store.schema.tables import CASES, DATASETS, RECORDINGS, StoredDataset

CASE_COLUMNS = (CASES.c.id.label("case_id"), CASES.c.body, CASES.c.extra)


class Freezable(Protocol):
    @property
    def digest(self) -> str: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def columns(self) -> Iterable[str]: ...
    @property
    def metadata_columns(self) -> Iterable[str]: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Case]: ...


def freeze_dataset(database: Database, dataset: Freezable) -> StoredDataset:
    """Stores the cases whole or not at all, unless the very same are there already."""
    with database.write() as connection:
        connection.execute(
            upsert(connection, DATASETS)
            .values(
                id=dataset.digest,
                fingerprint=dataset.fingerprint,
                size=len(dataset),
                columns=sorted(dataset.columns),
                metadata_columns=sorted(dataset.metadata_columns),
                used_at=Now(),
            )
            .on_conflict_do_update(index_elements=["id"], set_={"used_at": Now()})
        )
        first = select(CASES.c.position).where(CASES.c.dataset_id == dataset.digest).limit(1)
        if connection.scalar(first) is None:
            rows = (_row(dataset.digest, position, case) for position, case in enumerate(dataset))
            for batch in batches(rows):
                recordings = [each for row in batch for each in row.pop("recordings")]
                connection.execute(CASES.insert(), batch)
                if recordings:
                    connection.execute(RECORDINGS.insert(), recordings)
    return get_dataset(database, dataset.digest)


def get_dataset(database: Database, dataset_id: str) -> StoredDataset:
    with database.read() as connection, session_on(connection) as session:
        return session.get_one(StoredDataset, dataset_id)


class StoredCases:
    """A frozen dataset, which can be planned with as one fresh from its file can."""

    def __init__(self, database: Database, dataset_id: str) -> None:
        self._database = database
        self.dataset = get_dataset(database, dataset_id)
        self.columns = frozenset(self.dataset.columns)
        self.metadata_columns = self.dataset.metadata_columns
        self.recorded_repeats = count_repeats(database, dataset_id)

    def __iter__(self) -> Iterator[Case]:
        query = select(*CASE_COLUMNS).where(CASES.c.dataset_id == self.dataset.id)
        query = query.order_by(CASES.c.position)
        for page in pages(self._database, query, CASES.c.position, self.dataset.size, PAGE):
            yield from map(case_from, page)

    def with_recordings(self) -> Iterator[Case]:
        """The cases whole, as they were frozen."""
        if not self.recorded_repeats:
            yield from self
            return
        database, at, dataset = self._database, CASES.c.position, self.dataset
        query = select(at, *CASE_COLUMNS).where(CASES.c.dataset_id == dataset.id).order_by(at)
        reads = (query, at), recordings_read(dataset.id)
        for span in spans(database, range(dataset.size), PAGE, *reads):
            recordings = recordings_at(database, dataset.id, span)
            for row in database.rows(query.where(among(at, span))):
                yield replace(case_from(row), recordings=recordings[row.position])


def case_from(row: AnyRow) -> Case:
    """The case in a row that has `CASE_COLUMNS`."""
    return Case(id=row.case_id, metadata=row.extra, **row.body)


def draw_of(case_id: str) -> float:
    return int(digest(["sample", case_id])[:13], 16) / 16**13


def _row(dataset_id: str, position: int, case: Case) -> dict[str, Any]:
    body = case.to_dict()
    body.pop("recordings", None)
    return {
        "recordings": list(recording_rows(dataset_id, position, case)),
        "dataset_id": dataset_id,
        "position": position,
        "id": body.pop("id"),
        "question_hash": case.question_hash,
        "draw": draw_of(case.id),
        "extra": body.pop("metadata"),
        "body": {name: value for name, value in body.items() if value is not None},
        **case_search_columns(case.id, body, case.metadata),
    }
