"""The one join through which every record of a result is read."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.decision.calibration import CONSENSUS, GraderCalibration, parse_calibration
from opticdisc.shared.domain.demographics import UNKNOWN_DEMOGRAPHICS, Demographics
from opticdisc.shared.domain.image_attributes import ImageAttributes
from opticdisc.shared.domain.method_names import CUP_METHOD, PERSON, SUPPLIED
from opticdisc.shared.domain.statuses import PENDING, PENDING_REASON, SKIPPED
from opticdisc.shared.results import EyeMeasurement, PhotographResult, append_cup_rejection
from opticdisc.shared.store import aliases
from opticdisc.shared.store.database import Connection, Store, build_in_clause, iter_pages
from opticdisc.shared.store.schema import (
    cups,
    current_decisions,
    decisions,
    evidence,
    eyes,
    files,
    metadata_assertions,
    photographs,
    policies,
    preparations,
    segmentations,
    visits,
)

_PAGE_ROWS = 1000
# A placeholder id such as ANON may be on a whole archive.
_MAX_RECENT_PHOTOGRAPHS = 300


@dataclass(frozen=True, kw_only=True)
class FileResult:
    """An input file and its result."""

    file_id: int
    path: str
    origin: str
    source: str
    # The path and id of the photograph's first file, if this is a later one.
    duplicate_of: str = ""
    duplicate_of_id: int | None = None
    # Another file has since been written to the same path.
    overwritten: bool = False
    result: PhotographResult


class _PolicyInfo(NamedTuple):
    name: str = ""
    calibration: GraderCalibration = CONSENSUS


_disc, _cup = segmentations.alias("disc_result"), segmentations.alias("cup_result")
_IS_CURRENT = decisions.c.id == current_decisions.c.decision_id


def _join_result_tables(
    start: sa.FromClause, decision_condition: Any = _IS_CURRENT
) -> sa.FromClause:
    """Both databases skip the outer joins from which no column is selected."""

    def select_result_id(method: Any) -> sa.ScalarSelect[int]:
        return (
            sa.select(sa.func.max(segmentations.c.id))
            .where(
                segmentations.c.photograph_id == decisions.c.photograph_id,
                segmentations.c.method == method,
            )
            .where(segmentations.c.id <= evidence.c.newest_result_id)
            .correlate(decisions, evidence)
            .scalar_subquery()
        )

    return (
        start.outerjoin(current_decisions, current_decisions.c.photograph_id == photographs.c.id)
        .outerjoin(decisions, decision_condition)
        .outerjoin(eyes, eyes.c.id == photographs.c.eye_id)
        .outerjoin(visits, visits.c.id == eyes.c.visit_id)
        .outerjoin(preparations, preparations.c.photograph_id == photographs.c.id)
        .outerjoin(evidence, evidence.c.id == decisions.c.evidence_id)
        .outerjoin(_disc, _disc.c.id == select_result_id(decisions.c.method))
        .outerjoin(_cup, _cup.c.id == select_result_id(CUP_METHOD))
        .outerjoin(cups, cups.c.id == evidence.c.cup_id)
    )


def _extract_feature(table: sa.FromClause, name: str) -> Any:
    return sa.type_coerce(table.c.signals, sa.JSON)[name].as_float()


_coalesce = sa.func.coalesce
_STATUS = _coalesce(decisions.c.status, PENDING)
_CUP_SOURCE = sa.case(
    (decisions.c.cdr.is_(None), ""),
    (decisions.c.cup.is_not(None), PERSON),
    (evidence.c.cup_id.is_not(None), SUPPLIED),
    else_=CUP_METHOD,
)
# The expression of each field of the records.
_COLUMNS: dict[str, Any] = {
    **{x.key: x for table in (evidence, preparations, decisions, photographs) for x in table.c},
    **{x: _coalesce(decisions.c[x], "") for x in ("person", "method")},
    **{x: _coalesce(decisions.c[x], "") for x in ("grading_action", "request_hash")},
    **{x: _coalesce(decisions.c[x], sa.false()) for x in ("is_retryable", "is_sampled")},
    "photograph_id": photographs.c.id,
    "revision": current_decisions.c.revision,
    "visit_id": eyes.c.visit_id,
    "sort_date": visits.c.sort_date,
    "decision_id": decisions.c.id,
    "decided_at": decisions.c.created_at,
    "status": _STATUS,
    "reason": _coalesce(decisions.c.reason, PENDING_REASON),
    "stored_measures": decisions.c.measures,
    "drawn_disc": decisions.c.disc,
    "drawn_cup": decisions.c.cup,
    "method_disc": _disc.c.disc,
    "network_cup": _cup.c.cup,
    "supplied_cup_id": evidence.c.cup_id,
    "supplied_cup": cups.c.contour,
    "cup_source": _CUP_SOURCE,
    "model_version": _coalesce(_disc.c.model_version, ""),
    "cup_model_version": _coalesce(sa.case((_CUP_SOURCE == CUP_METHOD, _cup.c.model_version)), ""),
    "software_version": _coalesce(evidence.c.software_version, decisions.c.software_version, ""),
    "locator_version": _coalesce(preparations.c.model_version, ""),
    "prepare_signals": preparations.c.signals,
    "network_signals": _cup.c.signals,
    "quality": _coalesce(*(_extract_feature(x, "quality") for x in (_cup, preparations))),
    "crop_scale": preparations.c.scale,
}


def _select_fields(names: Iterable[str], source: sa.FromClause) -> sa.Select:
    return sa.select(*(_COLUMNS[name].label(name) for name in names)).select_from(source)


def _select_results(source: sa.FromClause) -> sa.Select:
    return _select_fields(
        [*_RESULT_FIELDS, "cup_rejection_reason", "prepare_signals", "network_signals"], source
    )


def _select_measurements(first_omitted_field: str) -> sa.Select:
    names = EyeMeasurement._fields[: EyeMeasurement._fields.index(first_omitted_field)]
    return _select_fields(
        [*names, "policy_id", "cup_rejection_reason", "patient_name", "dicom_json"],
        _join_result_tables(photographs),
    )


_RESULT_FIELDS = [field.name for field in fields(PhotographResult) if field.name in _COLUMNS]
_CURRENT = _select_results(_join_result_tables(photographs)).where(
    build_in_clause(photographs.c.id, "ids")
)
_HISTORY = (
    _select_results(_join_result_tables(photographs, decisions.c.photograph_id == photographs.c.id))
    .where(photographs.c.id == sa.bindparam("id"), decisions.c.id.is_not(None))
    .order_by(decisions.c.id)
)
_DECISION_FIELDS = (
    *("decision_id", "status", "person", "method", "cdr", "cdr_low", "cdr_high"),
    *("evidence_id", "supplied_cup_id"),
)
_DECISIONS = _select_fields(
    _DECISION_FIELDS, decisions.outerjoin(evidence, evidence.c.id == decisions.c.evidence_id)
).where(build_in_clause(decisions.c.id, "ids"))
_first_file, _earlier_file = files.alias("first_file"), files.alias("earlier_file")
_FIRST_FILE_ID = (
    sa.select(sa.func.min(_earlier_file.c.id))
    .where(_earlier_file.c.photograph_id == files.c.photograph_id, _earlier_file.c.id < files.c.id)
    .correlate(files)
    .scalar_subquery()
)
# The columns of `files` that stand in for a rejected file's result.
_file_eye = eyes.alias("file_eye")
_REJECTION_COLUMNS = {
    **{x.key: x for x in files.c["status", "reason", "patient_id", "eye", "acquisition_date"]},
    "visit_id": sa.select(_file_eye.c.visit_id)
    .where(_file_eye.c.id == files.c.eye_id)
    .scalar_subquery(),
}
_FILES = _select_results(
    _join_result_tables(
        files.outerjoin(photographs, photographs.c.id == files.c.photograph_id)
    ).outerjoin(_first_file, _first_file.c.id == _FIRST_FILE_ID)
).add_columns(
    *files.c["id", "path", "origin", "source", "path_hash"],
    *(column.label(f"rejected_{name}") for name, column in _REJECTION_COLUMNS.items()),
    _first_file.c.id.label("first_file_id"),
    _first_file.c.path.label("first_path"),
)
_FLAG_INPUTS = _select_measurements("sort_date")
_UNSKIPPED_FLAG_INPUTS = _FLAG_INPUTS.where(_STATUS != SKIPPED)
_MEASUREMENTS = (
    _select_measurements("calibration")
    .add_columns(*(_extract_feature(x, "macula_x") for x in (preparations, _cup)))
    .add_columns(_extract_feature(preparations, "turned"))
    .where(build_in_clause(photographs.c.patient_id, "ids"), _STATUS != SKIPPED)
)
_REJECTED_FILES = (
    sa.select(*(column.label(name) for name, column in _REJECTION_COLUMNS.items()))
    .add_columns(files.c.id.label("file_id"), visits.c.sort_date.label("sort_date"))
    .select_from(visits.join(eyes).join(files, files.c.eye_id == eyes.c.id))
    .where(build_in_clause(visits.c.patient_id, "ids"), files.c.status != SKIPPED)
)
_IDENTITY_ASSERTIONS = (
    sa.select(*metadata_assertions.c["photograph_id", "source", "patient_id", "patient_name"])
    .join_from(metadata_assertions, photographs)
    .where(build_in_clause(photographs.c.patient_id, "ids"))
    .order_by(metadata_assertions.c.source == PERSON, metadata_assertions.c.id)
)
_POLICIES = sa.select(*policies.c["id", "name", "toml"]).where(
    build_in_clause(policies.c.id, "ids")
)


def get_results(connection: Connection, ids: Collection[int]) -> dict[int, PhotographResult]:
    """Return the current result of each photograph in `ids` that exists."""
    rows = connection.execute(_CURRENT, {"ids": list(ids)}).all()
    return dict(zip((x.photograph_id for x in rows), _to_results(connection, rows), strict=True))


def list_history(connection: Connection, photograph_id: int) -> list[PhotographResult]:
    """Return every decision on a photograph, oldest first."""
    return _to_results(connection, connection.execute(_HISTORY, {"id": photograph_id}).all())


def get_decisions(connection: Connection, ids: Collection[int]) -> dict[int, PhotographResult]:
    """Return decisions by id, with `_DECISION_FIELDS` only, which is cheap enough in bulk."""
    rows = connection.execute(_DECISIONS, {"ids": list(ids)}).mappings() if ids else ()
    return {row["decision_id"]: PhotographResult(**row) for row in rows}


def list_file_results(connection: Connection, file_ids: Collection[int]) -> list[FileResult]:
    query = _FILES.where(files.c.id.in_(file_ids)).order_by(files.c.id)
    return _to_file_results(connection, connection.execute(query).all())


def count_files(store: Store) -> int:
    with store.read() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(files)).scalar_one()


def iter_file_results(store: Store) -> Iterator[FileResult]:
    """Yield every file's result, in order of arrival."""
    for rows in iter_pages(store, _FILES, files.c.id, _PAGE_ROWS):
        with store.read() as connection:
            page = _to_file_results(connection, rows)
        yield from page


def get_patient_histories(
    connection: Connection, patient_ids: Collection[str]
) -> dict[str, list[EyeMeasurement]]:
    """Return the input of `assess_patient`: all photographs and rejected files but the skipped."""
    parameters = {"ids": list(patient_ids)}
    rows = connection.execute(_MEASUREMENTS, parameters).all()
    rejected = connection.execute(_REJECTED_FILES, parameters).mappings().all()
    histories = defaultdict(list)
    for x in (*_to_measurements(connection, rows), *(EyeMeasurement(**row) for row in rejected)):
        histories[x.patient_id].append(x)
    return dict(histories)


def list_flag_inputs(connection: Connection, ids: Collection[int]) -> list[EyeMeasurement]:
    """Return these photographs. This and the functions below read only what a flag depends on."""
    query = _FLAG_INPUTS.where(photographs.c.id.in_(ids))
    return _to_measurements(connection, connection.execute(query).all())


def list_visit_flag_inputs(connection: Connection, ids: Collection[int]) -> list[EyeMeasurement]:
    # With a condition on the outer join instead, SQLite would scan every photograph.
    eye = eyes.alias()
    at_visits = photographs.c.eye_id.in_(sa.select(eye.c.id).where(eye.c.visit_id.in_(ids)))
    rows = connection.execute(_UNSKIPPED_FLAG_INPUTS.where(at_visits)).all() if ids else []
    return _to_measurements(connection, rows)


def list_recent_flag_inputs(connection: Connection, patient_id: str) -> list[EyeMeasurement]:
    """Return a patient's latest photographs, newest first."""
    query = _UNSKIPPED_FLAG_INPUTS.where(photographs.c.patient_id == patient_id)
    query = query.order_by(photographs.c.id.desc()).limit(_MAX_RECENT_PHOTOGRAPHS)
    return _to_measurements(connection, connection.execute(query).all()) if patient_id else []


def iter_unfiled_flag_inputs(store: Store) -> Iterator[list[EyeMeasurement]]:
    """Yield pages of the photographs that have no patient, in id order."""
    query = _UNSKIPPED_FLAG_INPUTS.where(photographs.c.patient_id == "")
    for rows in iter_pages(store, query, query.selected_columns.photograph_id, _PAGE_ROWS):
        with store.read() as connection:
            page = _to_measurements(connection, rows)
        yield page


def _get_policies(connection: Connection, rows: Iterable[Any]) -> dict[int | None, _PolicyInfo]:
    """A join would repeat a policy's text in every row."""
    ids = list({row.policy_id for row in rows})
    stored = connection.execute(_POLICIES, {"ids": ids}) if any(ids) else ()
    return defaultdict(
        _PolicyInfo, {x.id: _PolicyInfo(x.name, parse_calibration(x.toml)) for x in stored}
    )


def _get_reason(row: Any) -> str:
    return append_cup_rejection(row.reason, row.cup_rejection_reason, row.status, row.person)


def _get_eye_seen(*features: float | None) -> str:
    if not features:
        return ""
    locator_x, network_x, turned = features
    locator = {"macula_x": locator_x, "turned": turned}
    return ImageAttributes.from_features(locator, {"macula_x": network_x}).eye_seen


def _to_measurements(connection: Connection, rows: Collection[Any]) -> list[EyeMeasurement]:
    policy_by_id, measurements = _get_policies(connection, rows), []
    field_count = next((row._fields.index("policy_id") for row in rows), 0)
    for row in rows:
        policy_id, cup_rejection, name, dicom_json, *features = row[field_count:]
        demographics = Demographics.from_header(name, dicom_json)
        calibration, eye_seen = policy_by_id[policy_id].calibration, _get_eye_seen(*features)
        measurement = EyeMeasurement(  # type: ignore[misc]
            *row[:field_count],
            calibration=calibration,
            eye_seen=eye_seen,
            demographics=demographics,
        )
        if cup_rejection and measurement.reason:
            measurement = measurement._replace(reason=_get_reason(row))
        measurements.append(measurement)
    return _apply_identity_corrections(connection, measurements)


def _apply_identity_corrections(
    connection: Connection, measurements: list[EyeMeasurement]
) -> list[EyeMeasurement]:
    """Apply corrections and merges. They are read only for the few patients whose headers vary."""
    first: dict[str, Demographics] = {}
    patient_ids = {
        x.patient_id
        for x in measurements
        if x.patient_id and first.setdefault(x.patient_id, x.demographics) != x.demographics
    }
    if not patient_ids:
        return measurements
    merged = aliases.get_merged_demographics(connection, patient_ids)
    assigned_ids, reassigned_ids, renamed_ids = set(), set(), set()
    for row in connection.execute(_IDENTITY_ASSERTIONS, {"ids": list(patient_ids)}):
        # An id that is typed for an upload comes first, and corrects nothing.
        if row.patient_id and row.source == PERSON and row.photograph_id in assigned_ids:
            reassigned_ids.add(row.photograph_id)
        if row.patient_id:
            assigned_ids.add(row.photograph_id)
        if row.patient_name is not None and row.source == PERSON:
            renamed_ids.add(row.photograph_id)

    def correct_demographics(x: EyeMeasurement) -> EyeMeasurement:
        demographics = x.demographics
        if x.photograph_id in reassigned_ids:
            demographics = UNKNOWN_DEMOGRAPHICS
        elif x.photograph_id in renamed_ids:
            demographics = Demographics(demographics.name)
        return x._replace(demographics=demographics._replace(merged=merged.get(x.patient_id, ())))

    return [correct_demographics(x) if x.patient_id in patient_ids else x for x in measurements]


def _to_results(connection: Connection, rows: Collection[Any]) -> list[PhotographResult]:
    policy_by_id = _get_policies(connection, rows)
    return [
        PhotographResult(
            **dict[str, Any](zip(_RESULT_FIELDS, row, strict=False), reason=_get_reason(row)),
            policy=policy_by_id[row.policy_id].name,
            calibration=policy_by_id[row.policy_id].calibration,
            attributes=ImageAttributes.from_features(row.prepare_signals, row.network_signals),
        )
        for row in rows
    ]


def _to_file_results(connection: Connection, rows: Collection[Any]) -> list[FileResult]:
    return [
        FileResult(
            file_id=row.id,
            path=row.path,
            origin=row.origin,
            source=row.source,
            duplicate_of=row.first_path or "",
            duplicate_of_id=row.first_file_id,
            overwritten=row.path_hash is None,
            result=_to_rejection(row) if row.rejected_status else result,
        )
        for row, result in zip(rows, _to_results(connection, rows), strict=True)
    ]


def _to_rejection(row: Any) -> PhotographResult:
    values = {x: getattr(row, f"rejected_{x}") for x in _REJECTION_COLUMNS}
    return PhotographResult(**values, software_version="")
