"""data_dictionary.csv: the type, unit and meaning of each column of the exported tables."""

from collections.abc import Iterator
from pathlib import Path

from opticdisc.orchestrator.export import results_csv
from opticdisc.orchestrator.export.csv_writer import write_table
from opticdisc.orchestrator.export.patient_tables import COLUMNS_BY_TABLE
from opticdisc.shared.domain.measures import MEASURES

_FIELDS = ("table", "column", "type", "unit", "description")
_UNITS_BY_SUFFIX = {
    "_px": "px",
    "_px2": "px^2",
    "_mm": "mm",
    "_mm2": "mm^2",
    "_deg": "degree",
    "_diameters": "disc diameter",
    "_mmhg": "mmHg",
    "_per_year": "1/year",
}
# The columns that are no `Measure`, by type. A key of the form table:column takes precedence.
_DESCRIPTIONS = {
    "number": {
        "cdr": "Vertical cup-to-disc ratio (CDR)",
        "cdr_low": "Lower end of the CDR's 90% interval",
        "cdr_high": "Upper end of the CDR's 90% interval",
        "doubt": "Estimated probability that the disc or the CDR is far off",
        "confidence": "The chosen method's own score, from 0 to 1",
        "quality": "Quality of the picture of the disc, from 0 to 1",
        "spacing_x_mm": "Width of one pixel on the retina",
        "spacing_y_mm": "Height of one pixel on the retina",
        "iop_mmhg": "Intraocular pressure, as given in the manifest",
        "other_eye_cdr": "CDR of the other eye at this visit",
        "cdr_asymmetry": "This eye's CDR less the other eye's",
        "previous_cdr": "CDR on previous_date",
        "cdr_change": "This CDR less previous_cdr",
        "baseline_cdr": "CDR on baseline_date",
        "cdr_slope_per_year": "Least-squares slope of the CDR over all comparable visits so far",
        "cdr_right": "CDR of the right eye at this visit",
        "cdr_left": "CDR of the left eye at this visit",
    },
    "integer": {
        "width_px": "Width of the photograph",
        "height_px": "Height of the photograph",
        "photographs": "Number of photographs of this eye at this visit",
    },
    "date": {
        "date": "Date of the photograph or visit",
        "patients.csv:date": "Date of the latest visit",
        "previous_date": "The earlier visit with which this one is compared",
        "baseline_date": "The first comparable visit",
        "referral_date": "Since when the referral has had its status",
        "next_due": "The day after which the patient is overdue",
    },
    "datetime": {"reviewed_at": "When the grader decided (UTC)"},
    "text": {
        "file": "Path below folder",
        "folder": "The input directory, or the sender",
        "status": "measured, review, ungradable, skipped, failed or pending",
        "reason": "Why the status is not measured",
        "visits.csv:reason": "The signs behind the action",
        "patients.csv:reason": "The signs behind the action",
        "patient_id": "The patient's id",
        "eye": "L or R, as the header, the manifest, the file's name or a person says",
        "eye_seen": "L or R, as the picture shows it",
        "cup_source": "Who drew the cup: net, supplied or person",
        "method": "The method whose disc was chosen",
        "model_version": "The model that drew the disc",
        "cup_model_version": "The model that drew the cup",
        "software_version": "The release that measured the photograph",
        "policy": "The policy that made the decision",
        "reviewed_by": "The grader who decided",
        "study_uid": "DICOM Study Instance UID",
        "sop_instance_uid": "DICOM SOP Instance UID",
        "duplicate_of": "The first file of the same photograph, whose result this row repeats",
        "note": "A remark on the eye or the file",
        "mask": "Path of the mask below the output directory",
        "overlay": "Path of the overlay below the output directory",
        "site": "Where the photograph was taken",
        "camera": "The camera that took the photograph",
        "photographer": "Who took the photograph",
        "flag": "above_limit, borderline, below_limit or not_assessed",
        "flag_reason": "Why the eye has its flag",
        "change": "How the CDR has changed since an earlier visit",
        "change_reason": "What the change rests on, or why there is no comparison",
        "action": "What is recommended for the patient",
        "retake": "The eyes to photograph again: R, L or RL",
        "referral": "open, sent or closed",
    },
}


def write_data_dictionary(output_directory: Path) -> None:
    write_table(output_directory / "data_dictionary.csv", _FIELDS, _iter_rows())


def _iter_rows() -> Iterator[dict[str, str]]:
    entries = {
        name: (value_type, description)
        for value_type, descriptions in _DESCRIPTIONS.items()
        for name, description in descriptions.items()
    }
    entries |= {x.name: ("number" if x.digits else "integer", x.label) for x in MEASURES}
    for table, columns in {"results.csv": results_csv.COLUMNS, **COLUMNS_BY_TABLE}.items():
        for name in columns:
            value_type, description = entries.get(f"{table}:{name}", entries.get(name, ("", "")))
            unit = next((x for suffix, x in _UNITS_BY_SUFFIX.items() if name.endswith(suffix)), "")
            yield dict(zip(_FIELDS, (table, name, value_type, unit, description), strict=True))
