"""The spans that the server receives."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "evalq_span",
        sa.Column("trace_id", sa.Text(), primary_key=True),
        sa.Column("span_id", sa.Text(), primary_key=True),
        sa.Column("service", sa.Text(), nullable=False),
        sa.Column("is_root", sa.Boolean(), nullable=False),
        sa.Column("ended_at", sa.Double(), nullable=False),
        sa.Column("received_at", sa.Double(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
    )
    op.create_index(
        "evalq_span_by_service", "evalq_span", ["service", "ended_at", "is_root", "trace_id"]
    )
    op.create_index("evalq_span_by_receipt", "evalq_span", ["received_at"])
