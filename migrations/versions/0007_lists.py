"""Alignments, the lists of patients and eyes, and the action in a DICOM report.

The lists are filled when they are first read.
"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_BYTEWISE_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _build_texts(*names: str) -> list[sa.Column]:
    return [sa.Column(name, sa.Text(), server_default="", nullable=False) for name in names]


def _build_numbers(*names: str, nullable: bool = True) -> list[sa.Column]:
    return [sa.Column(name, sa.Double(), nullable=nullable) for name in names]


def _build_foreign_key(table: str, column: str, owner: str) -> sa.ForeignKeyConstraint:
    name = f"fk_{table}_{column}"
    return sa.ForeignKeyConstraint([column], [f"{owner}.id"], name=name, ondelete="CASCADE")


def _create_index(table: str, *columns: str) -> None:
    op.create_index(f"ix_{table}_{'_'.join(columns)}", table, list(columns))


def _build_summary_columns() -> list[sa.Column]:
    return [
        sa.Column("date", sa.Date()),
        sa.Column("day", sa.Date(), nullable=False),
        sa.Column("visit_id", _ID, nullable=False),
        *_build_numbers("largest_cdr", nullable=False),
    ]


def upgrade() -> None:
    for column in _build_texts("action", "action_reason"):
        op.add_column("reports", column)
    op.create_table(
        "alignments",
        sa.Column("photograph_id", _ID, nullable=False, autoincrement=False),
        sa.Column("other_id", _ID, nullable=False, autoincrement=False),
        *_build_numbers("crop_scale", "other_crop_scale", nullable=False),
        sa.Column("is_same_eye", sa.Boolean()),
        sa.Column("matrix", sa.JSON()),
        _build_foreign_key("alignments", "photograph_id", "photographs"),
        _build_foreign_key("alignments", "other_id", "photographs"),
        sa.PrimaryKeyConstraint("photograph_id", "other_id", name="pk_alignments"),
    )
    _create_index("alignments", "other_id")
    op.create_table(
        "listed_patients",
        sa.Column("patient_id", _BYTEWISE_TEXT, nullable=False),
        *_build_summary_columns(),
        *_build_numbers("place", "referred_up_to", nullable=False),
        *_build_numbers("cdr_right", "cdr_left"),
        *_build_texts("action", "reason"),
        _build_foreign_key("listed_patients", "patient_id", "patients"),
        sa.PrimaryKeyConstraint("patient_id", name="pk_listed_patients"),
    )
    _create_index("listed_patients", "place", "visit_id")
    op.create_table(
        "listed_eyes",
        sa.Column("patient_id", _BYTEWISE_TEXT, nullable=False),
        sa.Column("place", sa.Integer(), nullable=False, autoincrement=False),
        *_build_summary_columns(),
        sa.Column("photograph_id", _ID),
        sa.Column("photographs", sa.Integer(), nullable=False),
        sa.Column("previous_date", sa.Date()),
        *_build_numbers("cdr", "cdr_low", "cdr_high", "other_eye_cdr"),
        *_build_numbers("cdr_asymmetry", "previous_cdr", "cdr_change"),
        *_build_texts("flag", "action", "eye", "change", "status", "reviewed_by"),
        *_build_texts("reason", "flag_reason", "change_reason"),
        _build_foreign_key("listed_eyes", "patient_id", "patients"),
        sa.PrimaryKeyConstraint("patient_id", "place", name="pk_listed_eyes"),
    )
    for table, kind in (("listed_patients", "action"), ("listed_eyes", "flag")):
        for name in ("day", "largest_cdr", kind):
            _create_index(table, name)
    op.create_table(
        "outdated_patients",
        sa.Column("id", _ID, nullable=False),
        sa.Column("patient_id", sa.Text(), nullable=False),
        _build_foreign_key("outdated_patients", "patient_id", "patients"),
        sa.PrimaryKeyConstraint("id", name="pk_outdated_patients"),
        sqlite_autoincrement=True,
    )
    _create_index("outdated_patients", "patient_id")
