"""Reports, the outbox, and tombstones of erased files."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _define_photograph_key(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(
        ["photograph_id"],
        ["photographs.id"],
        name=op.f(f"fk_{table}_photograph_id"),
        ondelete="CASCADE",
    )


def upgrade() -> None:
    op.create_table(
        "reports",
        sa.Column("photograph_id", Id, autoincrement=False, nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("decision_id", Id, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("uid_seed", sa.Text(), nullable=False),
        sa.Column("patient_id", sa.Text(), nullable=False),
        sa.Column("patient_name", sa.Text(), nullable=False),
        sa.Column("eye", sa.Text(), nullable=False),
        _define_photograph_key("reports"),
        sa.PrimaryKeyConstraint("photograph_id", "number", name=op.f("pk_reports")),
    )
    op.create_table(
        "outbox",
        sa.Column("photograph_id", Id, autoincrement=False, nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("report_number", sa.Integer()),
        sa.Column("due_at", sa.Double()),
        sa.Column("priority", sa.SmallInteger(), server_default="0", nullable=False),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failure", sa.Text(), server_default="", nullable=False),
        _define_photograph_key("outbox"),
        sa.PrimaryKeyConstraint("photograph_id", "destination", name=op.f("pk_outbox")),
    )
    op.create_index(
        "ix_outbox_due",
        "outbox",
        ["destination", "priority", "due_at"],
        sqlite_where=sa.text("due_at IS NOT NULL"),
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_table(
        "forgotten",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_forgotten")),
    )
