"""Revisions replace the invalidation queue, and `gradings` is folded into `decisions`.

The summaries are derived, so they are created empty and every patient starts out stale.
"""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_BYTEWISE_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    _drop_status_counters()
    _fold_gradings()
    op.drop_column("photographs", "hint_by")
    _add_revisions()
    for table in ("outdated_patients", "listed_eyes", "listed_patients"):
        op.drop_table(table)
    _create_summaries()


def _drop_status_counters() -> None:
    for event in ("insert", "update", "delete"):
        if op.get_bind().dialect.name == "sqlite":
            op.execute(f"DROP TRIGGER tally_outcomes_{event}")
            op.execute(f"DROP TRIGGER tally_files_{event}")
        else:
            op.execute(f"DROP FUNCTION tally_{event}() CASCADE")
    op.drop_table("tallies")


def _fold_gradings() -> None:
    op.add_column("decisions", sa.Column("grading_action", sa.Text()))
    op.add_column("decisions", sa.Column("request_hash", sa.Text()))
    op.add_column("decisions", sa.Column("is_sampled", sa.Boolean()))
    op.execute(
        "UPDATE decisions SET grading_action = gradings.action, request_hash = gradings.request, "
        "is_sampled = nullif(gradings.is_sampled, false) "
        "FROM gradings WHERE gradings.decision_id = decisions.id"
    )
    op.drop_table("gradings")
    _create_partial_index("decisions", "is_sampled", "is_sampled", "is_sampled IS NOT NULL")


def _add_revisions() -> None:
    for table, name in (
        ("patients", "revision"),
        ("patients", "summary_revision"),
        ("outcomes", "revision"),
        ("reports", "revision"),
    ):
        op.add_column(table, sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    op.execute("UPDATE patients SET revision = 1")
    _create_partial_index("patients", "stale", "revision", "revision > summary_revision")
    op.execute(
        "UPDATE reports SET revision = -1 WHERE decision_id NOT IN "
        "(SELECT decision_id FROM outcomes WHERE outcomes.photograph_id = reports.photograph_id)"
    )


def _create_summaries() -> None:
    _create_summary_table(
        "patient_summaries",
        [],
        *_build_numbers("sort_key", nullable=False),
        *_build_numbers("cdr_right", "cdr_left"),
        *_build_texts("action", "reason", "retake"),
        *_build_numbers("max_referring_limit", "referral_margin", nullable=False),
        *_build_texts("referral"),
        sa.Column("referral_date", sa.Date()),
        sa.Column("next_due", sa.Date()),
    )
    _create_index("patient_summaries", "next_due")
    _create_summary_table(
        "visit_summaries",
        [sa.Column("visit_index", sa.Integer(), nullable=False, autoincrement=False)],
        *_build_numbers("sort_key", nullable=False),
        *_build_numbers("cdr_right", "cdr_left"),
        *_build_texts("action", "reason", "retake"),
    )
    _create_index("visit_summaries", "action")
    _create_index("visit_summaries", "sort_key", "visit_id")
    _create_index("patient_summaries", "action")
    _create_index("patient_summaries", "sort_key", "visit_id")
    _create_summary_table(
        "eye_summaries",
        [sa.Column("sort_key", sa.Integer(), nullable=False, autoincrement=False)],
        sa.Column("photograph_id", _ID),
        sa.Column("file_id", _ID),
        sa.Column("photographs", sa.Integer(), nullable=False),
        sa.Column("previous_date", sa.Date()),
        *_build_numbers("cdr", "cdr_low", "cdr_high", "other_eye_cdr"),
        *_build_numbers("cdr_asymmetry", "previous_cdr", "cdr_change"),
        sa.Column("baseline_date", sa.Date()),
        *_build_numbers("baseline_cdr", "cdr_slope_per_year"),
        *_build_texts("flag", "action", "eye", "change", "status", "reviewed_by"),
        *_build_texts("reason", "flag_reason", "change_reason"),
    )
    _create_index("eye_summaries", "flag")


def _create_summary_table(table: str, keys: list[sa.Column], *columns: sa.Column) -> None:
    op.create_table(
        table,
        sa.Column("patient_id", _BYTEWISE_TEXT, nullable=False),
        *keys,
        sa.Column("date", sa.Date()),
        sa.Column("sort_date", sa.Date(), nullable=False),
        sa.Column("visit_id", _ID, nullable=False),
        *_build_numbers("largest_cdr", nullable=False),
        *columns,
        sa.ForeignKeyConstraint(
            ["patient_id"], ["patients.id"], name=f"fk_{table}_patient_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("patient_id", *(key.name for key in keys), name=f"pk_{table}"),
    )
    _create_index(table, "sort_date")
    _create_index(table, "largest_cdr")


def _build_texts(*names: str) -> list[sa.Column]:
    return [sa.Column(name, sa.Text(), server_default="", nullable=False) for name in names]


def _build_numbers(*names: str, nullable: bool = True) -> list[sa.Column]:
    return [sa.Column(name, sa.Double(), nullable=nullable) for name in names]


def _create_index(table: str, *columns: str) -> None:
    op.create_index(f"ix_{table}_{'_'.join(columns)}", table, list(columns))


def _create_partial_index(table: str, suffix: str, column: str, condition: str) -> None:
    op.execute(f"CREATE INDEX ix_{table}_{suffix} ON {table} ({column}) WHERE {condition}")
