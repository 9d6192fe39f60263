"""How each table is copied from one store into another, derived from the schema's metadata.

A new table or column is copied with no change here, unless it references a row without a foreign
key. Then `get_referenced_table` raises until the column is listed below.
"""

import sqlalchemy as sa

from opticdisc.shared.store import schema

# Summaries are derived again. A login is valid for one store only.
OMITTED_TABLES = (
    schema.patient_summaries,
    schema.visit_summaries,
    schema.eye_summaries,
    schema.sessions,
    schema.login_attempts,
)

# A row whose key is already in the target is that row, and references are redirected to it.
NATURAL_KEYS = {
    schema.policies: ("sha256",),
    schema.visits: ("patient_id", "visit_key"),
    schema.eyes: ("visit_id", "laterality"),
    schema.patient_merges: ("old_id", "new_id", "created_at", "undone_at"),
}
# Of rows with one primary key, the first store's is kept.
SHARED_TABLES = (
    schema.properties,
    schema.patients,
    schema.layouts,
    schema.tombstones,
    schema.accounts,
)

# The columns that have no foreign key, by name. None marks an id that is the same in every store.
_IMPLICIT_REFERENCES = {
    "cup_id": schema.cups,
    "decision_id": schema.decisions,
    "evidence_id": schema.evidence,
    "eye_id": schema.eyes,
    "file_id": schema.files,
    "merge_id": schema.patient_merges,
    "merged_from": schema.patients,
    "newest_result_id": schema.segmentations,
    "patient_id": schema.patients,
    "photograph_id": schema.photographs,
    "policy_id": schema.policies,
    "visit_id": schema.visits,
    "issued_id": None,
    "layout_id": None,
}


def has_serial_id(table: sa.Table) -> bool:
    return bool(table.dialect_options["sqlite"]["autoincrement"])


def get_referenced_table(column: sa.Column) -> sa.Table | None:
    """Return the table whose ids `column` holds. A table's own id references that table."""
    if column.foreign_keys:
        return next(iter(column.foreign_keys)).column.table
    if column.key == "id" and (has_serial_id(column.table) or column.table is schema.patients):
        return column.table
    if column.key in _IMPLICIT_REFERENCES:
        return _IMPLICIT_REFERENCES[column.key]
    if column.key.endswith("_id") or column.type is schema.Id:
        raise LookupError(f"{column} needs a foreign key, or an entry in _IMPLICIT_REFERENCES")
    return None


def list_copied_tables() -> list[sa.Table]:
    """Return them in an order in which ids are mapped before they are referenced."""
    tables = dict.fromkeys([*SHARED_TABLES, *NATURAL_KEYS, *schema.metadata.sorted_tables])
    return [table for table in tables if table not in OMITTED_TABLES]
