"""Freezes what a run needs to stop early: its order, and the baseline that it faces."""

import zlib
from dataclasses import replace

from evalq_core.analysis.gate.settling import never_settled, without_margin
from evalq_core.spec.run_config import Stopping
from evalq_core.store.creation import NewRun, new_id
from evalq_core.store.schema.tables import Run


def with_stopping(new: NewRun, baseline: Run | None) -> NewRun:
    """The run with an order of its own, or with a note of why it will take every case."""
    config = new.config
    if not config.paired:
        return _noting(new, "An unpaired gate is not decided early, so every case is run.")
    if baseline is None and not config.gate.metrics:
        return _noting(
            new, "With no baseline and no rule for a metric to decide on, every case is run."
        )
    # A group's id is random, and its runs then share an order, so that they can be compared.
    seed = zlib.crc32((new.group_id or new_id()).encode())
    stopping = Stopping(seed=seed, baseline=baseline.id if baseline else None)
    new = replace(new, config=config.model_copy(update={"stopping": stopping}))
    if rules := never_settled(config) + (without_margin(config) if baseline else []):
        return _noting(
            new, f"A failure can stop the run early. A pass takes every case: {'; '.join(rules)}."
        )
    return new


def _noting(new: NewRun, note: str) -> NewRun:
    return replace(new, notes=(*new.notes, note))
