"""Merges of patients."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_PATIENT_COLUMNS = ("old_id", "new_id", "surviving_id")


def upgrade() -> None:
    op.create_table(
        "patient_merges",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=name == "surviving_id") for name in _PATIENT_COLUMNS),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("author", sa.Text(), server_default="", nullable=False),
        sa.Column("undone_at", sa.Double()),
        sa.Column("undone_by", sa.Text(), server_default="", nullable=False),
        sa.Column("demographics", sa.JSON(), nullable=False),
        sa.Column("new_names", sa.JSON(), nullable=False),
        *(
            sa.ForeignKeyConstraint(
                [name], ["patients.id"], name=f"fk_patient_merges_{name}", ondelete="CASCADE"
            )
            for name in _PATIENT_COLUMNS
        ),
        sa.PrimaryKeyConstraint("id", name="pk_patient_merges"),
        sqlite_autoincrement=True,
    )
    for name in _PATIENT_COLUMNS:
        op.create_index(f"ix_patient_merges_{name}", "patient_merges", [name])
    for table in ("files", "referral_events"):
        op.add_column(table, sa.Column("merged_from", sa.Text(), server_default="", nullable=False))
    op.add_column(
        "referral_events",
        sa.Column("merge_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite")),
    )
