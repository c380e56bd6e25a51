"""The command to type next."""

from evalq_core.record import RunRecord


def next_steps(record: RunRecord) -> list[str]:
    return [f"evalq resume {record.id}"]
