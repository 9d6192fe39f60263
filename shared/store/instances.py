"""Queries by SOP Instance UID, for storage commitment and for retrieval from a PACS."""

import json
from collections.abc import Collection
from datetime import date
from typing import NamedTuple

import sqlalchemy as sa

from opticdisc.shared.broker.steps import LIVE, split_into_chunks
from opticdisc.shared.domain.statuses import PENDING
from opticdisc.shared.store import database
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.schema import (
    current_decisions,
    files,
    originals,
    patients,
    photographs,
)

_BATCH_SIZE = 500


class StoredInstance(NamedTuple):
    sop_instance_uid: str
    dicom_json: str
    status: str
    has_original: bool

    def get_attribute(self, keyword: str) -> str:
        """Return the value in the header as it was received, without any correction."""
        return str(json.loads(self.dicom_json or "{}").get(keyword, ""))


class LivePhotograph(NamedTuple):
    id: int
    issued_id: str
    issuer: str
    acquisition_date: date | None


def list_instances(store: Store, sop_instance_uids: Collection[str]) -> list[StoredInstance]:
    """Return the photographs that have one of `sop_instance_uids`, oldest first for each UID."""
    query = database.select_record(
        StoredInstance,
        photographs,
        status=sa.func.coalesce(current_decisions.c.status, PENDING),
        has_original=sa.exists().where(originals.c.photograph_id == photographs.c.id),
    )
    query = query.outerjoin_from(photographs, current_decisions).order_by(photographs.c.id)
    with store.read() as connection:
        return [
            StoredInstance._make(row)
            for uids in split_into_chunks(sorted(set(sop_instance_uids) - {""}), _BATCH_SIZE)
            for row in connection.execute(query.where(photographs.c.sop_instance_uid.in_(uids)))
        ]


def get_rejected_statuses(store: Store, source: str, paths: Collection[str]) -> dict[str, str]:
    """Return the status of the latest file that intake rejected at each of `paths`."""
    query = sa.select(files.c.path, files.c.status).order_by(files.c.id)
    query = query.where(files.c.source == source, files.c.status.is_not(None))
    with store.read() as connection:
        return {
            row.path: row.status
            for batch in split_into_chunks(list(paths), _BATCH_SIZE)
            for row in connection.execute(query.where(files.c.path.in_(batch)))
        }


def list_live_photographs(
    store: Store, *, after_id: int, arrived_since: float, limit: int
) -> list[LivePhotograph]:
    """Return the photographs that have a patient and are no backlog, oldest first."""
    query = (
        database.select_record(LivePhotograph, photographs, patients)
        .join_from(photographs, patients, patients.c.id == photographs.c.patient_id)
        .where(photographs.c.id > after_id, photographs.c.arrived_at >= arrived_since)
        .where(photographs.c.priority == LIVE, photographs.c.patient_id != "")
        .order_by(photographs.c.id)
    )
    with store.read() as connection:
        return database.fetch_all(LivePhotograph, connection.execute(query.limit(limit)))
