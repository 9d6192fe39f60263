"""What people record about referrals."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _build_foreign_key(table: str, column: str, parent: str) -> sa.ForeignKeyConstraint:
    name = f"fk_{table}_{column}"
    return sa.ForeignKeyConstraint([column], [f"{parent}.id"], name=name, ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "referral_events",
        sa.Column("id", _ID, nullable=False),
        sa.Column("patient_id", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("recorded_on", sa.Date(), nullable=False),
        *(
            sa.Column(name, sa.Text(), server_default="", nullable=False)
            for name in ("status", "author", "outcome", "reason", "note")
        ),
        sa.Column("is_bulk", sa.Boolean(), nullable=False),
        _build_foreign_key("referral_events", "patient_id", "patients"),
        sa.PrimaryKeyConstraint("id", name="pk_referral_events"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "referral_photographs",
        sa.Column("event_id", _ID, nullable=False, autoincrement=False),
        sa.Column("photograph_id", _ID, nullable=False, autoincrement=False),
        sa.Column("eye", sa.Text(), server_default="", nullable=False),
        sa.Column("cdr", sa.Double()),
        _build_foreign_key("referral_photographs", "event_id", "referral_events"),
        _build_foreign_key("referral_photographs", "photograph_id", "photographs"),
        sa.PrimaryKeyConstraint("event_id", "photograph_id", name="pk_referral_photographs"),
    )
    for table, column in (
        ("referral_events", "patient_id"),
        ("referral_events", "created_at"),
        ("referral_photographs", "photograph_id"),
    ):
        op.create_index(f"ix_{table}_{column}", table, [column])
