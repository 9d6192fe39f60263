"""A photograph's site, camera, photographer and pressure, and the release that measured it."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    for table, column in (
        ("photographs", "site"),
        ("photographs", "camera"),
        ("photographs", "photographer"),
        ("evidence", "software_version"),
        ("decisions", "software_version"),
    ):
        op.add_column(table, sa.Column(column, sa.Text(), server_default="", nullable=False))
    for table in ("photographs", "eye_summaries"):
        op.add_column(table, sa.Column("iop_mmhg", sa.Double()))
