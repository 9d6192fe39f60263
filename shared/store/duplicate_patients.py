"""The keys by which two patient ids can be recognised as one person."""

from collections.abc import Iterator

import sqlalchemy as sa

from opticdisc.shared.domain.demographics import Demographics
from opticdisc.shared.domain.statuses import MEASURED, REVIEW
from opticdisc.shared.store.database import Store, iter_pages
from opticdisc.shared.store.schema import current_decisions, files, photographs, preparations

_PAGE_ROWS = 2000
_PATIENTS = sa.select(*photographs.c["id", "patient_id"]).where(photographs.c.patient_id != "")
# Unrelated patients can have the same blank or unreadable image.
_GRADABLE = _PATIENTS.join_from(photographs, current_decisions).where(
    current_decisions.c.status.in_([MEASURED, REVIEW])
)


def iter_image_keys(store: Store, patient_id: str = "") -> Iterator[tuple[str, str | bytes]]:
    """Yield patient ids with file hashes and pixel fingerprints; all, or those of `patient_id`."""
    for column in (files.c.sha256, preparations.c.fingerprint):
        query = _GRADABLE.join(column.table, column.table.c.photograph_id == photographs.c.id)
        query = query.add_columns(column).where(sa.func.length(column) > 0)
        if patient_id:
            own = query.where(photographs.c.patient_id == patient_id).correlate(None)
            query = query.where(column.in_(own.with_only_columns(column)))
            if column.table is preparations:
                # A copy keeps its date, whose index saves reading every fingerprint.
                day = photographs.c.acquisition_date
                query = query.where(day.in_(own.with_only_columns(day)) | day.is_(None))
        with store.read() as connection:
            yield from ((row[1], row[2]) for row in connection.execute(query))


def iter_demographics(store: Store, patient_id: str = "") -> Iterator[tuple[str, Demographics]]:
    """Yield patient ids with demographics; all, or those with a birth date of `patient_id`."""
    query = _PATIENTS.add_columns(*photographs.c["patient_name", "dicom_json"])
    if patient_id:
        with store.read() as connection:
            own = connection.execute(query.where(photographs.c.patient_id == patient_id))
            birth_dates = {Demographics.from_header(*row[2:]).birth_date for row in own} - {""}
        matches = (photographs.c.dicom_json.contains(f'BirthDate": "{x}') for x in birth_dates)
        query = query.where(sa.or_(sa.false(), *matches))
    for page in iter_pages(store, query, photographs.c.id, _PAGE_ROWS):
        yield from ((row.patient_id, Demographics.from_header(*row[2:])) for row in page)
