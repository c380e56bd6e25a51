"""What a run is waiting for, and how many of its results came from the cache."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("evalq_run", sa.Column("waiting", sa.Text(), nullable=True))
    op.add_column(
        "evalq_run", sa.Column("cached_results", sa.Integer(), nullable=False, server_default="0")
    )
