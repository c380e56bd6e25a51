"""The hashes that identify a dataset. They are stored, so they must never change."""

import hashlib
from collections.abc import Iterable


class DatasetDigest:
    """The running hash that identifies a dataset, fed each case's id and JSON in order."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, case_id: str, body: str) -> None:
        self._hash.update(f"{case_id}\n{body}\n".encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()[:32]


def fingerprint_of(questions: Iterable[tuple[str, str]]) -> str:
    """A hash of pairs of a case's id and its question's hash, whatever their order."""
    hashes = (hashlib.sha256(f"{question}{case_id}".encode()) for case_id, question in questions)
    return f"{sum(int.from_bytes(each.digest()) for each in hashes) % 2**128:032x}"
