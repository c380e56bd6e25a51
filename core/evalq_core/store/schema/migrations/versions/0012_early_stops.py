"""How many cases a run that may stop early has released, and the decision that stopped it."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("evalq_run", sa.Column("released", sa.Integer(), nullable=True))
    op.add_column("evalq_run", sa.Column("stop_json", sa.Text(), nullable=True))
