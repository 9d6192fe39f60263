"""The pipeline's tables."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
BLOBS = {
    "originals": ["data"],
    "preparations": ["fingerprint", "detail_jpeg", "preview_jpeg", "crop_rgb"],
}


def upgrade() -> None:
    op.create_table(
        "layouts",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("names", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_layouts")),
    )
    op.create_table(
        "photographs",
        sa.Column("id", Id, nullable=False),
        sa.Column("identity", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), server_default="", nullable=False),
        sa.Column("arrived_at", sa.Double(), nullable=False),
        sa.Column("priority", sa.SmallInteger(), server_default="0", nullable=False),
        sa.Column("patient_id", sa.Text(), server_default="", nullable=False),
        sa.Column("patient_name", sa.Text(), server_default="", nullable=False),
        sa.Column("study_uid", sa.Text(), server_default="", nullable=False),
        sa.Column("sop_instance_uid", sa.Text(), server_default="", nullable=False),
        sa.Column("taken_on", sa.Date()),
        sa.Column("eye", sa.Text(), server_default="", nullable=False),
        sa.Column("spacing_x_mm", sa.Double()),
        sa.Column("spacing_y_mm", sa.Double()),
        sa.Column("conflicts_with", Id),
        sa.Column("hint_x_px", sa.Double()),
        sa.Column("hint_y_px", sa.Double()),
        sa.Column("hint_by", sa.Text(), server_default="", nullable=False),
        sa.Column("dicom_json", sa.Text(), server_default="", nullable=False),
        sa.ForeignKeyConstraint(
            ["conflicts_with"],
            ["photographs.id"],
            name=op.f("fk_photographs_conflicts_with"),
            ondelete="SET NULL",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_photographs")),
        sa.UniqueConstraint("identity", name=op.f("uq_photographs_identity")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_photographs_arrived_at"), "photographs", ["arrived_at"])
    op.create_index(
        "ix_photographs_conflicts_with",
        "photographs",
        ["conflicts_with"],
        sqlite_where=sa.text("conflicts_with IS NOT NULL"),
        postgresql_where=sa.text("conflicts_with IS NOT NULL"),
    )
    op.create_index(op.f("ix_photographs_patient_id"), "photographs", ["patient_id"])
    op.create_index(
        op.f("ix_photographs_patient_name_patient_id"),
        "photographs",
        ["patient_name", "patient_id"],
    )
    op.create_index(op.f("ix_photographs_sop_instance_uid"), "photographs", ["sop_instance_uid"])
    op.create_index(
        op.f("ix_photographs_taken_on_arrived_at"), "photographs", ["taken_on", "arrived_at"]
    )
    op.create_table(
        "policies",
        sa.Column("id", Id, nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("toml", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_policies")),
        sa.UniqueConstraint("sha256", name=op.f("uq_policies_sha256")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "properties",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_properties")),
    )
    op.create_table(
        "cups",
        sa.Column("id", Id, nullable=False),
        sa.Column("photograph_id", Id, nullable=False),
        sa.Column("sha256", sa.Text(), server_default="", nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("refusal", sa.Text(), server_default="", nullable=False),
        sa.Column("width_px", sa.Integer()),
        sa.Column("height_px", sa.Integer()),
        sa.Column("outline", sa.LargeBinary()),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_cups_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_cups")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_cups_photograph_id"), "cups", ["photograph_id"])
    op.create_table(
        "decisions",
        sa.Column("id", Id, nullable=False),
        sa.Column("photograph_id", Id, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("policy_id", Id),
        sa.Column("evidence_id", Id),
        sa.Column("person", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), server_default="", nullable=False),
        sa.Column("method", sa.Text()),
        sa.Column("confidence", sa.Double()),
        sa.Column("doubt", sa.Double()),
        sa.Column("cdr", sa.Double()),
        sa.Column("cdr_low", sa.Double()),
        sa.Column("cdr_high", sa.Double()),
        sa.Column("measures", sa.JSON()),
        sa.Column("disc", sa.LargeBinary()),
        sa.Column("cup", sa.LargeBinary()),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_decisions_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_decisions")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_decisions_photograph_id"), "decisions", ["photograph_id"])
    op.create_table(
        "evidence",
        sa.Column("id", Id, nullable=False),
        sa.Column("photograph_id", Id, nullable=False),
        sa.Column("layout_id", sa.BigInteger(), nullable=False),
        sa.Column("newest_result_id", Id, nullable=False),
        sa.Column("cup_id", Id),
        sa.Column("cup_refusal", sa.Text(), server_default="", nullable=False),
        sa.Column("vector", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_evidence_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_evidence")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_evidence_photograph_id"), "evidence", ["photograph_id"])
    op.create_table(
        "files",
        sa.Column("id", Id, nullable=False),
        sa.Column("place", sa.Text()),
        sa.Column("source", sa.Text(), server_default="", nullable=False),
        sa.Column("origin", sa.Text(), server_default="", nullable=False),
        sa.Column("path", sa.Text(), server_default="", nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("mtime_ns", sa.BigInteger()),
        sa.Column("sha256", sa.Text(), server_default="", nullable=False),
        sa.Column("written_bytes", sa.BigInteger()),
        sa.Column("naming", sa.Text(), server_default="", nullable=False),
        sa.Column("arrived_at", sa.Double(), nullable=False),
        sa.Column("photograph_id", Id),
        sa.Column("status", sa.Text()),
        sa.Column("reason", sa.Text(), server_default="", nullable=False),
        sa.Column("patient_id", sa.Text(), server_default="", nullable=False),
        sa.Column("eye", sa.Text(), server_default="", nullable=False),
        sa.Column("taken_on", sa.Date()),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_files_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_files")),
        sa.UniqueConstraint("place", name=op.f("uq_files_place")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_files_path"), "files", ["path"])
    op.create_index(op.f("ix_files_photograph_id"), "files", ["photograph_id"])
    op.create_index(
        "ix_files_status",
        "files",
        ["status"],
        sqlite_where=sa.text("status IS NOT NULL"),
        postgresql_where=sa.text("status IS NOT NULL"),
    )
    op.create_table(
        "originals",
        sa.Column("photograph_id", Id, autoincrement=False, nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("stored_at", sa.Double(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_originals_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("photograph_id", name=op.f("pk_originals")),
    )
    op.create_table(
        "outcomes",
        sa.Column("photograph_id", Id, autoincrement=False, nullable=False),
        sa.Column("decision_id", Id, nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("method", sa.Text()),
        sa.Column("doubt", sa.Double(), server_default="0", nullable=False),
        sa.Column("by_person", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_outcomes_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("photograph_id", name=op.f("pk_outcomes")),
    )
    op.create_index(
        op.f("ix_outcomes_status_doubt_photograph_id"),
        "outcomes",
        ["status", "doubt", "photograph_id"],
    )
    op.create_table(
        "policy_choices",
        sa.Column("id", Id, nullable=False),
        sa.Column("policy_id", Id, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["policy_id"], ["policies.id"], name=op.f("fk_policy_choices_policy_id")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_policy_choices")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "preparations",
        sa.Column("photograph_id", Id, autoincrement=False, nullable=False),
        sa.Column("width_px", sa.Integer(), nullable=False),
        sa.Column("height_px", sa.Integer(), nullable=False),
        sa.Column("model_version", sa.Text(), server_default="", nullable=False),
        sa.Column("signals", sa.JSON(), nullable=False),
        sa.Column("origin_x_px", sa.Double()),
        sa.Column("origin_y_px", sa.Double()),
        sa.Column("scale", sa.Double()),
        sa.Column("fingerprint", sa.LargeBinary()),
        sa.Column("detail_jpeg", sa.LargeBinary()),
        sa.Column("preview_jpeg", sa.LargeBinary(), nullable=False),
        sa.Column("crop_rgb", sa.LargeBinary()),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_preparations_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("photograph_id", name=op.f("pk_preparations")),
    )
    op.create_table(
        "results",
        sa.Column("id", Id, nullable=False),
        sa.Column("photograph_id", Id, nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("model_version", sa.Text(), server_default="", nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("failure", sa.Text()),
        sa.Column("confidence", sa.Double()),
        sa.Column("signals", sa.JSON()),
        sa.Column("disc", sa.LargeBinary()),
        sa.Column("cup", sa.LargeBinary()),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_results_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_results")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "ix_results_failure",
        "results",
        ["failure"],
        sqlite_where=sa.text("failure IS NOT NULL"),
        postgresql_where=sa.text("failure IS NOT NULL"),
    )
    op.create_index(op.f("ix_results_photograph_id_method"), "results", ["photograph_id", "method"])
    op.create_table(
        "work",
        sa.Column("id", Id, nullable=False),
        sa.Column("photograph_id", Id, nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("priority", sa.SmallInteger(), server_default="0", nullable=False),
        sa.Column("attempts", sa.SmallInteger(), server_default="0", nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("started_at", sa.Double()),
        sa.ForeignKeyConstraint(
            ["photograph_id"],
            ["photographs.id"],
            name=op.f("fk_work_photograph_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_work")),
        sa.UniqueConstraint("photograph_id", "step", name=op.f("uq_work_photograph_id_step")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        op.f("ix_work_step_priority_photograph_id"), "work", ["step", "priority", "photograph_id"]
    )
    properties = sa.table("properties", sa.column("name"), sa.column("value"))
    op.execute(properties.insert().values(name="secret", value=secrets.token_hex(32)))
    if op.get_bind().dialect.name == "postgresql":
        for table, columns in BLOBS.items():
            for column in columns:
                op.execute(f"ALTER TABLE {table} ALTER {column} SET STORAGE EXTERNAL")
