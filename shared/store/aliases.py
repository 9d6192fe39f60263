"""The ids that a merge has retired, and the surviving patient of each."""

from collections.abc import Collection

import sqlalchemy as sa

from opticdisc.shared.domain.demographics import Demographics
from opticdisc.shared.store.database import Connection, build_in_clause
from opticdisc.shared.store.schema import patient_merges

_merges = patient_merges.c
_SELECT_ACTIVE = sa.select(_merges.new_id, _merges.surviving_id, _merges.new_names).where(
    _merges.old_id == sa.bindparam("id"), _merges.surviving_id.is_not(None)
)
_SELECT_DEMOGRAPHICS = sa.select(_merges.surviving_id, _merges.demographics).where(
    build_in_clause(_merges.surviving_id, "ids")
)


def resolve_id(connection: Connection, patient_id: str) -> str:
    """Return the id of the surviving patient, which is `patient_id` unless that was merged."""
    return resolve_patient(connection, patient_id, None)[0]


def resolve_patient(
    connection: Connection, patient_id: str, name: str | None
) -> tuple[str, str | None]:
    """Return the surviving patient's id and name. A name that no merge has seen is unchanged."""
    while patient_id and (merge := connection.execute(_SELECT_ACTIVE, {"id": patient_id}).first()):
        patient_id, name = merge.new_id, merge.new_names.get(name, name)
    return patient_id, name


def list_all_ids(connection: Connection, surviving_id: str) -> list[str]:
    """Return `surviving_id`, then every id that is merged into it."""
    query = sa.select(_merges.old_id).where(_merges.surviving_id == surviving_id)
    return [surviving_id, *connection.scalars(query.order_by(_merges.id))]


def get_merged_demographics(
    connection: Connection, patient_ids: Collection[str]
) -> dict[str, tuple[Demographics, ...]]:
    merged: dict[str, tuple[Demographics, ...]] = {}
    for patient_id, rows in connection.execute(_SELECT_DEMOGRAPHICS, {"ids": list(patient_ids)}):
        merged[patient_id] = (*merged.get(patient_id, ()), *(Demographics(*row) for row in rows))
    return merged
