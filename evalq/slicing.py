"""Breaks a stored run down by columns that it was not started with."""

import json
from collections.abc import Sequence

from evalq_core.analysis.records import record_of
from evalq_core.analysis.summary import summarise
from evalq_core.jsontext import to_json
from evalq_core.planning.checks import check_slices
from evalq_core.record import RunRecord
from evalq_core.store.database import Database
from evalq_core.store.datasets import StoredCases
from evalq_core.store.runs import Run


def sliced(database: Database, run: Run, columns: Sequence[str]) -> Run:
    """A copy that reads as if it had been run with these slices. The stored run is unchanged."""
    slices = list(dict.fromkeys(columns))
    check_slices(slices, StoredCases(database, run.dataset_id))
    config = json.loads(run.config_json) | {"slices": slices}
    fields = run.model_dump()
    fields["config_json"] = to_json(config)
    return Run(**fields)


def sliced_record(database: Database, run: Run, columns: Sequence[str]) -> RunRecord:
    record = record_of(database, run)
    if set(columns) <= record.slices.keys():
        slices = {column: record.slices[column] for column in columns}
    else:
        slices = summarise(database, sliced(database, run, columns)).slices
    return record.model_copy(update={"slices": slices})
