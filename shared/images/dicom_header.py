"""Reading the patient, study, laterality and pixel spacing from a DICOM header."""

import json
import re
from contextlib import suppress
from datetime import date

from pydicom import Dataset
from pydicom.multival import MultiValue

from opticdisc.shared.header import Header, format_patient_name, is_plausible_spacing
from opticdisc.shared.metadata import (
    normalise_dicom_date,
    normalise_dicom_eye,
    normalise_dicom_text,
    normalise_label,
)

# Marks the objects that opticdisc writes, so that they are skipped if a PACS sends them back.
MODEL_NAME = "opticdisc"

_STORED_KEYWORDS = (
    "SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "StudyDate",
    "StudyTime", "StudyID", "StudyDescription", "AccessionNumber", "ReferringPhysicianName",
    "PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex",
    "NumberOfFrames", "PatientOrientation", "LossyImageCompression", "LossyImageCompressionRatio",
    "LossyImageCompressionMethod", "BurnedInAnnotation", "TimezoneOffsetFromUTC", "Rows", "Columns",
)  # fmt: skip
# A Secondary Capture's content date may be the day of the export, so it comes last.
_DATE_KEYWORDS = ("AcquisitionDateTime", "AcquisitionDate", "StudyDate", "ContentDate")


def to_header(dataset: Dataset) -> Header:
    attributes = {key: text for key in _STORED_KEYWORDS if (text := get_text(dataset, key))}
    spacing_y_mm, spacing_x_mm = _get_spacing_mm(dataset)
    return Header(
        patient_id=attributes.get("PatientID", ""),
        patient_name=attributes.get("PatientName", ""),
        study_uid=attributes.get("StudyInstanceUID", ""),
        acquisition_date=_get_acquisition_date(dataset),
        eye=_get_laterality(dataset),
        spacing_x_mm=spacing_x_mm,
        spacing_y_mm=spacing_y_mm,
        sop_instance_uid=attributes.get("SOPInstanceUID", ""),
        dicom_json=json.dumps(attributes),
        site=normalise_label(get_text(dataset, "InstitutionName")),
        camera=_get_camera(dataset),
        photographer=normalise_label(format_patient_name(get_text(dataset, "OperatorsName"))),
    )


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return an attribute in its DICOM string form; empty if it is absent or unreadable."""
    try:
        value = dataset.get(keyword)
        text = "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value or "")
    except Exception:
        return ""
    return normalise_dicom_text(text)


def get_sequence_texts(dataset: Dataset, sequence_keyword: str, keyword: str) -> list[str]:
    """Return the attribute `keyword` of each item of a sequence."""
    try:
        return [get_text(item, keyword) for item in dataset.get(sequence_keyword) or ()]
    except Exception:  # A sequence that cannot be read counts as absent.
        return []


def normalise_term(text: str) -> str:
    return re.sub("[^A-Z]", "", text.upper())


def _get_camera(dataset: Dataset) -> str:
    """The serial number, or else the station's name, distinguishes two cameras of one model."""
    maker, model, serial_number, station = (
        normalise_label(get_text(dataset, keyword))
        for keyword in (
            "Manufacturer",
            "ManufacturerModelName",
            "DeviceSerialNumber",
            "StationName",
        )
    )
    return normalise_label(f"{maker} {model} {serial_number or station}")


def _get_laterality(dataset: Dataset) -> str:
    return normalise_dicom_eye(
        get_text(dataset, keyword) for keyword in ("ImageLaterality", "Laterality")
    )


def _get_acquisition_date(dataset: Dataset) -> date | None:
    return normalise_dicom_date(get_text(dataset, keyword) for keyword in _DATE_KEYWORDS)


def _get_spacing_mm(dataset: Dataset) -> tuple[float, float] | tuple[None, None]:
    """Return the row and column spacing, if they are plausible for a retina."""
    with suppress(ValueError):
        rows_mm, columns_mm = map(float, get_text(dataset, "PixelSpacing").split("\\"))
        width_px = int(get_text(dataset, "Columns"))
        if is_plausible_spacing(columns_mm, width_px) and 0.8 <= rows_mm / columns_mm <= 1.25:
            return rows_mm, columns_mm
    return None, None
