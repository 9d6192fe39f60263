"""Accounts, their login attempts, and the audit log."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _build_foreign_key(column: str, parent: str) -> sa.ForeignKeyConstraint:
    name = f"fk_audit_entries_{column}"
    return sa.ForeignKeyConstraint([column], [f"{parent}.id"], name=name, ondelete="SET NULL")


def upgrade() -> None:
    op.create_table(
        "accounts",
        sa.Column("name_key", sa.Text(), nullable=False),
        *(
            sa.Column(name, sa.Text(), server_default="", nullable=False)
            for name in ("name", "role", "password_hash", "token_hash")
        ),
        sa.Column("is_disabled", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("name_key", name="pk_accounts"),
    )
    op.create_table(
        "login_attempts",
        sa.Column("id", _ID, nullable=False),
        sa.Column("name_hash", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_login_attempts"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "audit_entries",
        sa.Column("id", _ID, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        *(
            sa.Column(name, sa.Text(), server_default="", nullable=False)
            for name in ("user_name", "event", "detail")
        ),
        sa.Column("patient_id", sa.Text()),
        sa.Column("photograph_id", _ID),
        _build_foreign_key("patient_id", "patients"),
        _build_foreign_key("photograph_id", "photographs"),
        sa.PrimaryKeyConstraint("id", name="pk_audit_entries"),
        sqlite_autoincrement=True,
    )
    for column in ("user_name", "patient_id", "photograph_id"):
        op.create_index(f"ix_audit_entries_{column}", "audit_entries", [column])
