"""The inputs of a decision: each method's segmentation, supplied cups, and their features."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from opticdisc.shared.decision.feature_matrix import FeatureMatrix
from opticdisc.shared.domain.records import Contour, Segmentation
from opticdisc.shared.domain.statuses import FAILED
from opticdisc.shared.store import database
from opticdisc.shared.store.database import Connection, Store, build_in_clause
from opticdisc.shared.store.job_queue import IS_UNRESOLVED_FAILURE
from opticdisc.shared.store.schema import cups, current_decisions, evidence, layouts, segmentations


@dataclass(frozen=True, kw_only=True)
class NewCup:
    """A row for `schema.cups`. A rejected mask has no size and no contour."""

    sha256: str
    rejection_reason: str = ""
    width_px: int | None = None
    height_px: int | None = None
    contour: Contour | None = None


class StoredCup(NamedTuple):
    """The size and the contour are valid only if the mask was not rejected."""

    id: int
    photograph_id: int
    rejection_reason: str
    width_px: int
    height_px: int
    contour: Contour


_SELECT_CUPS = (
    database.select_record(StoredCup, cups)
    .where(build_in_clause(cups.c.photograph_id, "ids"))
    .order_by(cups.c.id)
)


def add_cup(connection: Connection, photograph_id: int, cup: NewCup) -> None:
    connection.execute(cups.insert(), {"photograph_id": photograph_id, **vars(cup)})


def has_cup(connection: Connection, photograph_id: int) -> bool:
    return bool(
        connection.scalar(sa.exists().where(cups.c.photograph_id == photograph_id).select())
    )


def get_latest_cups(
    connection: Connection, photograph_ids: Collection[int]
) -> dict[int, StoredCup]:
    cursor = connection.execute(_SELECT_CUPS, {"ids": list(photograph_ids)})
    return {cup.photograph_id: cup for cup in database.fetch_all(StoredCup, cursor)}


_INSERT_EVIDENCE = evidence.insert().returning(evidence.c.photograph_id, evidence.c.id)


@dataclass(frozen=True, kw_only=True)
class NewEvidence:
    """A row for `schema.evidence`, which explains the fields."""

    photograph_id: int
    layout_id: int
    newest_result_id: int
    cup_id: int | None
    cup_rejection_reason: str
    values: NDArray[np.float32]


def register_feature_names(store: Store, names: tuple[str, ...]) -> int:
    layout_id = int.from_bytes(hashlib.sha256("\n".join(names).encode()).digest()[:7])
    with store.write() as connection:
        new = store.build_insert(layouts).values(id=layout_id, names=list(names))
        connection.execute(new.on_conflict_do_nothing())
    return layout_id


def add_evidence(connection: Connection, new: Sequence[NewEvidence]) -> dict[int, int]:
    """Return the new rows' ids, by photograph id."""
    inserted = (
        connection.execute(_INSERT_EVIDENCE, [_to_evidence_row(item) for item in new])
        if new
        else ()
    )
    return {row.photograph_id: row.id for row in inserted}


def get_evidence(connection: Connection, evidence_id: int) -> FeatureMatrix:
    query = sa.select(evidence.c.vector, layouts.c.names).join_from(
        evidence, layouts, layouts.c.id == evidence.c.layout_id
    )
    row = connection.execute(query.where(evidence.c.id == evidence_id)).one()
    return FeatureMatrix(
        feature_names=tuple(row.names), values=np.frombuffer(row.vector, "<f4")[None]
    )


def _to_evidence_row(new: NewEvidence) -> dict[str, object]:
    row = dict(vars(new), vector=new.values.astype("<f4").tobytes())
    del row["values"]
    return row


@dataclass(frozen=True, kw_only=True)
class NewSegmentation:
    """With neither a segmentation nor `failure`, the method ran and found no disc."""

    segmentation: Segmentation | None = None
    failure: str | None = None


class StoredSegmentation(NamedTuple):
    """A row of `schema.segmentations`, which explains the fields."""

    id: int
    photograph_id: int
    method: str
    model_version: str
    failure: str | None
    # None where `disc` is.
    confidence: float
    signals: dict[str, float]
    disc: Contour | None
    cup: Contour | None

    @property
    def segmentation(self) -> Segmentation | None:
        if self.disc is None:
            return None
        return Segmentation(
            disc=self.disc, cup=self.cup, confidence=self.confidence, signals=self.signals
        )


class FailedMethod(NamedTuple):
    photograph_id: int
    method: str


_INSERT_SEGMENTATION = segmentations.insert()
_RESULTS = (
    database.select_record(StoredSegmentation, segmentations)
    .where(build_in_clause(segmentations.c.photograph_id, "ids"))
    .order_by(segmentations.c.id)
)


def add_segmentations(
    connection: Connection, method: str, model_version: str, outputs: Mapping[int, NewSegmentation]
) -> None:
    """Store one method's results, which are given by photograph id."""
    common = {"method": method, "model_version": model_version}
    if outputs:
        connection.execute(
            _INSERT_SEGMENTATION,
            [
                {"photograph_id": id_, **common, **_to_segmentation_row(result)}
                for id_, result in outputs.items()
            ],
        )


def get_latest_segmentations(
    connection: Connection, photograph_ids: Collection[int]
) -> dict[int, dict[str, StoredSegmentation]]:
    """Return each photograph's newest result for each method."""
    newest: dict[int, dict[str, StoredSegmentation]] = {}
    cursor = connection.execute(_RESULTS, {"ids": list(photograph_ids)})
    for result in database.fetch_all(StoredSegmentation, cursor):
        newest.setdefault(result.photograph_id, {})[result.method] = result
    return newest


def get_segmentations_as_of(
    connection: Connection, photograph_id: int, result_id: int
) -> dict[str, StoredSegmentation]:
    """Return a decision's inputs: each method's newest result up to `result_id`."""
    cursor = connection.execute(
        _RESULTS.where(segmentations.c.id <= result_id), {"ids": [photograph_id]}
    )
    return {result.method: result for result in database.fetch_all(StoredSegmentation, cursor)}


def list_failed_methods(connection: Connection) -> list[FailedMethod]:
    """Return where one method failed and the cascade decided without it."""
    query = (
        database.select_record(FailedMethod, segmentations)
        .join_from(
            segmentations,
            current_decisions,
            current_decisions.c.photograph_id == segmentations.c.photograph_id,
        )
        .where(
            IS_UNRESOLVED_FAILURE,
            current_decisions.c.status != FAILED,
            ~current_decisions.c.by_person,
        )
    )
    return database.fetch_all(FailedMethod, connection.execute(query))


def _to_segmentation_row(output: NewSegmentation) -> dict[str, object]:
    segmentation = output.segmentation
    return {
        "failure": output.failure,
        "confidence": segmentation.confidence if segmentation else None,
        "signals": segmentation.signals if segmentation else {},
        "disc": segmentation.disc if segmentation else None,
        "cup": segmentation.cup if segmentation else None,
    }
