"""Deploys, schedules, verdicts and the outbox."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "evalq_deploy",
        sa.Column("number", SERIAL, nullable=False),
        sa.Column("benchmark", sa.Text(), nullable=False),
        sa.Column("environment", sa.Text(), nullable=False),
        sa.Column("commit", sa.Text(), nullable=False),
        sa.Column("identity", sa.Text(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=True),
        sa.Column("group_id", sa.Text(), nullable=False),
        sa.Column("deployed_at", sa.Double(), nullable=False),
        sa.Column("received_at", sa.Double(), nullable=False),
        sa.Column("waiting", sa.Boolean(), nullable=False),
        sa.Column("superseded", sa.Boolean(), nullable=False),
        sa.Column("problem", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("number"),
    )
    op.create_index("evalq_deploy_by_environment", "evalq_deploy", ["benchmark", "environment"])
    op.create_index("evalq_deploy_by_waiting", "evalq_deploy", ["waiting"])
    op.create_table(
        "evalq_delivery",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("deploy", SERIAL, nullable=False),
        sa.ForeignKeyConstraint(["deploy"], ["evalq_deploy.number"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "evalq_tick",
        sa.Column("benchmark", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("benchmark"),
    )
    op.create_table(
        "evalq_verdict",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("run_state", sa.Text(), nullable=True),
        sa.Column("baseline_id", sa.Text(), nullable=True),
        sa.Column("baseline_state", sa.Text(), nullable=True),
        sa.Column("verdict", sa.Text(), nullable=True),
        sa.Column("result", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["evalq_run.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id"),
    )
    op.create_table(
        "evalq_watch",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("endings_told", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["evalq_run.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id"),
    )
    op.create_table(
        "evalq_notice",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
