"""The time to a streamed answer's first token."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("evalq_task", sa.Column("first_token", sa.Double(), nullable=True))
