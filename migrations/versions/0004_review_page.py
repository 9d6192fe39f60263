"""The review page's tables: sessions, drafts, uploads, gradings and earlier crops."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _create_dependent_table(table: str, key: str, owner: str, *columns: sa.Column) -> None:
    """Create a table whose rows are deleted with those of `owner`."""
    keys = [key, *(column.name for column in columns if column.primary_key)]
    op.create_table(
        table,
        sa.Column(key, _ID, primary_key=True, autoincrement=False),
        *columns,
        sa.ForeignKeyConstraint(
            [key], [f"{owner}.id"], name=f"fk_{table}_{key}", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint(*keys, name=f"pk_{table}"),
    )


def upgrade() -> None:
    _create_dependent_table(
        "gradings",
        "decision_id",
        "decisions",
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("is_sampled", sa.Boolean(), nullable=False),
    )
    op.create_index("ix_gradings_is_sampled", "gradings", ["is_sampled"])
    _create_dependent_table(
        "earlier_crops",
        "decision_id",
        "decisions",
        sa.Column("model_version", sa.Text(), server_default="", nullable=False),
        sa.Column("signals", sa.JSON(), nullable=False),
        sa.Column("origin_x_px", sa.Double()),
        sa.Column("origin_y_px", sa.Double()),
        sa.Column("scale", sa.Double()),
        sa.Column("detail_jpeg", sa.LargeBinary()),
        sa.Column("crop_rgb", sa.LargeBinary()),
    )
    _create_dependent_table(
        "drafts",
        "photograph_id",
        "photographs",
        sa.Column("owner", sa.Text(), primary_key=True),
        sa.Column("is_sampled", sa.Boolean(), primary_key=True),
        sa.Column("method", sa.Text()),
        sa.Column("disc", sa.LargeBinary()),
        sa.Column("cup", sa.LargeBinary()),
    )
    _create_dependent_table(
        "uploads", "file_id", "files", sa.Column("owner", sa.Text(), primary_key=True)
    )
    op.create_table(
        "logins",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("person", sa.Text(), server_default="", nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_logins"),
    )
