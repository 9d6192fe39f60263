"""The columns of results.csv. `opticdisc.analyse` returns the same values."""

from datetime import UTC, datetime
from typing import Any

from opticdisc.shared.domain.measures import MEASURES, RATIO_DIGITS
from opticdisc.shared.results import PhotographResult

_FIRST_COLUMNS = (
    *("file", "status", "reason", "patient_id", "eye", "date"),
    *("cdr", "cdr_low", "cdr_high", "cup_source", "cdr_horizontal", "cdr_area", "doubt"),
    *("method", "confidence", "model_version", "cup_model_version", "policy", "reviewed_by"),
    "reviewed_at",
    *("disc_x_px", "disc_y_px", "disc_height_px", "disc_width_px", "disc_area_px2"),
    *("cup_height_px", "rim_superior_px", "rim_inferior_px", "rim_nasal_px", "rim_temporal_px"),
    *("rim_left_px", "rim_right_px", "width_px", "height_px", "spacing_x_mm", "spacing_y_mm"),
    *("disc_height_mm", "disc_width_mm", "disc_area_mm2", "cup_height_mm"),
    *("study_uid", "sop_instance_uid", "duplicate_of", "note", "folder", "mask", "overlay"),
    *("quality", "eye_seen"),
)

# A new column, even a measure, goes at the end of these, so that no column changes its index.
LAST_COLUMNS = ("site", "camera", "photographer", "software_version")
_MEASURE_COLUMNS = [measure.name for measure in MEASURES if measure.name not in LAST_COLUMNS]
COLUMNS = tuple(dict.fromkeys((*_FIRST_COLUMNS, *_MEASURE_COLUMNS, *LAST_COLUMNS)))

_SPACING_NOTE = "the pixel spacing is implausible for a picture of this width, and is not used"


def to_result_row(result: PhotographResult) -> dict[str, Any]:
    """Return the row for `result`. A missing value is None or the empty string."""
    ratios = {
        "cdr": result.cdr,
        "cdr_low": result.cdr_low,
        "cdr_high": result.cdr_high,
        "doubt": result.doubt,
        "confidence": result.confidence,
        "quality": result.attributes.quality,
    }
    notes = (result.laterality_note, _SPACING_NOTE if result.has_implausible_spacing else "")
    context = result.context
    row: dict[str, Any] = {
        **dict.fromkeys(COLUMNS),
        **{key: round(value, RATIO_DIGITS) for key, value in ratios.items() if value is not None},
        "status": result.status,
        "reason": result.reason,
        "patient_id": result.patient_id,
        "eye": result.eye,
        "eye_seen": result.attributes.eye_seen,
        "note": "; ".join(filter(None, notes)),
        "date": result.acquisition_date,
        "cup_source": result.cup_source,
        "method": result.method,
        "model_version": result.model_version,
        "cup_model_version": result.cup_model_version,
        "policy": result.policy,
        "reviewed_by": result.person,
        "reviewed_at": _format_timestamp(result.decided_at) if result.person else "",
        "width_px": result.width_px,
        "height_px": result.height_px,
        "spacing_x_mm": context.spacing_x_mm,
        "spacing_y_mm": context.spacing_y_mm,
        "study_uid": result.study_uid,
        "sop_instance_uid": result.sop_instance_uid,
        "site": result.site,
        "camera": result.camera,
        "photographer": result.photographer,
        "software_version": result.software_version,
    }
    return row | result.get_measures()


def _format_timestamp(epoch_s: float | None) -> str:
    return datetime.fromtimestamp(epoch_s or 0, UTC).isoformat(timespec="seconds")
