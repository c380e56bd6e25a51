"""How each label's case was chosen, and which runs were made only to calibrate."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column(
        "evalq_label",
        sa.Column("at_random", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.create_table(
        "evalq_calibration_run",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["evalq_run.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id"),
    )
