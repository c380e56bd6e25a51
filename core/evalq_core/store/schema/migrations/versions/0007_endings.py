"""The steps that a worker has no code for, and the last save that was counted for a task."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("evalq_worker", sa.Column("lacks", sa.Text(), nullable=True))
    op.add_column("evalq_task", sa.Column("last_save", sa.Text(), nullable=True))
