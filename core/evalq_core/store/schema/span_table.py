"""The spans that the server has received, from which a run freezes its cases."""

from typing import Any

from sqlalchemy import Double, Index

from evalq_core.store.schema.columns import JsonText, Label
from evalq_core.store.schema.tables import Stored, column, table_of


class StoredSpan(Stored, table=True):
    """`ended_at` is by the sender's clock, and `received_at` by the database's."""

    __tablename__ = "evalq_span"
    __table_args__ = (
        Index("evalq_span_by_service", "service", "ended_at", "is_root", "trace_id"),
        Index("evalq_span_by_receipt", "received_at"),
    )
    trace_id: str = column(Label, primary_key=True)
    span_id: str = column(Label, primary_key=True)
    service: str = column(Label)
    is_root: bool
    ended_at: float = column(Double)
    received_at: float = column(Double)
    body: dict[str, Any] = column(JsonText)


SPANS = table_of(StoredSpan)
