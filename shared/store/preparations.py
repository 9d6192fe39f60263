"""The output of `prepare`, the crops that it replaced, and registrations of pairs of crops."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from opticdisc.shared.broker.steps import split_into_chunks
from opticdisc.shared.domain.records import Crop, CropTransform, PreparedImage
from opticdisc.shared.images.stored_crop import decode_crop
from opticdisc.shared.store import database, patients
from opticdisc.shared.store.database import Connection, Store, build_in_clause, build_upsert
from opticdisc.shared.store.schema import (
    decisions,
    earlier_crops,
    photographs,
    preparations,
    registrations,
)


@dataclass(frozen=True, kw_only=True)
class NewPreparation:
    photograph_id: int
    width_px: int
    height_px: int
    model_version: str
    fingerprint: bytes | None = None
    prepared: PreparedImage


class PreparedImageInfo(NamedTuple):
    """The size and features of a photograph in which a disc was found."""

    photograph_id: int
    width_px: int
    height_px: int
    signals: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Previews:
    locator_version: str
    # A thumbnail of the whole photograph.
    preview_jpeg: bytes
    # The crop around the disc, and its transform. Both are None where no disc was found.
    detail_jpeg: bytes | None
    transform: CropTransform | None


_TRANSFORM = preparations.c["origin_x_px", "origin_y_px", "scale"]
_IS_REQUESTED = build_in_clause(preparations.c.photograph_id, "ids")
_HAS_DISC = _IS_REQUESTED & preparations.c.scale.is_not(None)
_SELECT_TRANSFORM = sa.select(preparations.c.photograph_id, *_TRANSFORM)
_CROP_TRANSFORMS = _SELECT_TRANSFORM.where(_HAS_DISC)
_CROPS = _CROP_TRANSFORMS.add_columns(
    sa.func.coalesce(preparations.c.crop_picture, preparations.c.detail_jpeg).label("jpeg")
)
_PREVIEWS = _SELECT_TRANSFORM.add_columns(
    *preparations.c["model_version", "detail_jpeg", "preview_jpeg"]
).where(_IS_REQUESTED)
_IMAGE_INFO = database.select_record(PreparedImageInfo, preparations).where(_HAS_DISC)


def save_preparations(connection: Connection, new_preparations: Sequence[NewPreparation]) -> None:
    """Insert `new_preparations`, replacing any earlier rows of the same photographs."""
    if new_preparations:
        statement = build_upsert(connection.dialect.name, preparations)
        connection.execute(statement, list(map(_to_row, new_preparations)))


def get_crops(connection: Connection, photograph_ids: Collection[int]) -> dict[int, Crop]:
    return {
        row.photograph_id: Crop(rgb=decode_crop(row.jpeg), transform=_to_transform(row))
        for row in connection.execute(_CROPS, {"ids": list(photograph_ids)})
    }


def get_crop_transforms(
    connection: Connection, photograph_ids: Collection[int]
) -> dict[int, CropTransform]:
    result = connection.execute(_CROP_TRANSFORMS, {"ids": list(photograph_ids)})
    return {row.photograph_id: _to_transform(row) for row in result}


def list_image_info(
    connection: Connection, photograph_ids: Collection[int]
) -> list[PreparedImageInfo]:
    return database.fetch_all(
        PreparedImageInfo, connection.execute(_IMAGE_INFO, {"ids": list(photograph_ids)})
    )


def get_previews(connection: Connection, photograph_ids: Collection[int]) -> dict[int, Previews]:
    """Omit the photographs that could not be decoded."""
    return {
        row.photograph_id: Previews(
            locator_version=row.model_version,
            preview_jpeg=row.preview_jpeg,
            detail_jpeg=row.detail_jpeg,
            transform=None if row.scale is None else _to_transform(row),
        )
        for row in connection.execute(_PREVIEWS, {"ids": list(photograph_ids)})
    }


def get_photograph_previews(connection: Connection, photograph_id: int) -> Previews | None:
    return get_previews(connection, [photograph_id]).get(photograph_id)


def _to_row(preparation: NewPreparation) -> dict[str, object]:
    prepared, crop = preparation.prepared, preparation.prepared.crop
    return {
        "photograph_id": preparation.photograph_id,
        "width_px": preparation.width_px,
        "height_px": preparation.height_px,
        "model_version": preparation.model_version,
        "fingerprint": preparation.fingerprint,
        "signals": prepared.signals,
        **{c.name: float(getattr(crop.transform, c.name)) if crop else None for c in _TRANSFORM},
        "detail_jpeg": prepared.detail_jpeg,
        "preview_jpeg": prepared.preview_jpeg,
        "crop_picture": prepared.crop_jpeg,
    }


def _to_transform(row: sa.Row) -> CropTransform:
    return CropTransform(origin_x_px=row.origin_x_px, origin_y_px=row.origin_y_px, scale=row.scale)


class Registration(NamedTuple):
    """A row of `schema.registrations`, which explains the fields."""

    photograph_id: int
    other_id: int
    crop_scale: float
    other_crop_scale: float
    is_same_eye: bool | None
    matrix: list[float] | None


_SELECT_REGISTRATIONS = database.select_record(Registration, registrations).where(
    build_in_clause(registrations.c.photograph_id, "ids")
)
_DETAIL = sa.select(preparations.c.detail_jpeg).filter_by(photograph_id=sa.bindparam("id"))
_WITHOUT_DETAIL = sa.select(preparations.c.photograph_id).where(
    build_in_clause(preparations.c.photograph_id, "ids"), preparations.c.detail_jpeg.is_(None)
)
_EXISTING = sa.select(photographs.c.id).where(build_in_clause(photographs.c.id, "ids"))
_PAGE_IDS = 5000


def list_registrations(connection: Connection, photograph_ids: list[int]) -> list[Registration]:
    results = []
    for page in split_into_chunks(photograph_ids, _PAGE_IDS):
        results += database.fetch_all(
            Registration, connection.execute(_SELECT_REGISTRATIONS, {"ids": page})
        )
    return results


def get_detail_jpeg(store: Store, photograph_id: int) -> bytes | None:
    with store.read() as connection:
        return connection.scalar(_DETAIL, {"id": photograph_id})


def get_ids_without_detail(store: Store, photograph_ids: list[int]) -> set[int]:
    results: set[int] = set()
    with store.read() as connection:
        for page in split_into_chunks(photograph_ids, _PAGE_IDS):
            results.update(connection.scalars(_WITHOUT_DETAIL, {"ids": page}))
    return results


def save_registrations(store: Store, pairs: Collection[Registration]) -> None:
    """Omit those of a photograph that has been erased meanwhile."""
    if not pairs:
        return
    with store.write() as connection:
        patients.lock_patient_assignment(connection)
        ids = {
            id_
            for registration in pairs
            for id_ in (registration.photograph_id, registration.other_id)
        }
        existing: set[int] = set()
        for page in split_into_chunks(ids, _PAGE_IDS):
            existing.update(connection.scalars(_EXISTING, {"ids": page}))
        if new_rows := [
            registration._asdict()
            for registration in pairs
            if {registration.photograph_id, registration.other_id} <= existing
        ]:
            connection.execute(build_upsert(connection.dialect.name, registrations), new_rows)


class EarlierCrop(NamedTuple):
    # The decision that replaced it.
    decision_id: int
    # Both are None where no disc was found.
    transform: CropTransform | None
    detail_jpeg: bytes | None


_CROP_COLUMNS = [column.name for column in earlier_crops.c if not column.primary_key]


def archive_crop(connection: Connection, photograph_id: int, decision_id: int) -> None:
    """Copy the photograph's crop, which this decision is about to replace."""
    crop = sa.select(sa.literal(decision_id), *(preparations.c[name] for name in _CROP_COLUMNS))
    connection.execute(
        earlier_crops.insert().from_select(
            ["decision_id", *_CROP_COLUMNS],
            crop.where(preparations.c.photograph_id == photograph_id),
        )
    )


def restore_crop(connection: Connection, photograph_id: int, crop: EarlierCrop) -> None:
    query = sa.select(*(earlier_crops.c[name] for name in _CROP_COLUMNS))
    values = connection.execute(query.filter_by(decision_id=crop.decision_id)).one()._asdict()
    connection.execute(preparations.update().filter_by(photograph_id=photograph_id), values)


def get_earlier_crop(
    connection: Connection, photograph_id: int, decision_id: int
) -> EarlierCrop | None:
    """Return the crop on which a decision was made; None if that is still the photograph's."""
    query = (
        sa.select(
            *earlier_crops.c["decision_id", "origin_x_px", "origin_y_px", "scale", "detail_jpeg"]
        )
        .join_from(earlier_crops, decisions)
        .where(decisions.c.photograph_id == photograph_id, decisions.c.id > decision_id)
        .order_by(decisions.c.id)
    )
    if (row := connection.execute(query.limit(1)).first()) is None:
        return None
    transform = row.scale and CropTransform(
        origin_x_px=row.origin_x_px, origin_y_px=row.origin_y_px, scale=row.scale
    )
    return EarlierCrop(row.decision_id, transform, row.detail_jpeg)
