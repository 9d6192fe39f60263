"""A result as DICOM objects in its photograph's study: Segmentation, overlay and report."""

import logging
import warnings
from contextlib import suppress
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import DataElement, Dataset, config, uid
from pydicom.datadict import dictionary_VR
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.valuerep import validate_value

from opticdisc.orchestrator.pacs import concepts, overlay
from opticdisc.orchestrator.pacs.report_content import build_measurement_report
from opticdisc.orchestrator.pacs.report_data import NOTICE, ReportData, ReportVersion
from opticdisc.shared.domain import geometry
from opticdisc.shared.images.dicom_header import MODEL_NAME
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.version import get_software_version

# highdicom's warnings quote invalid values, which may identify a patient.
warnings.filterwarnings("ignore", module="highdicom")
logging.getLogger("highdicom").propagate = False

SOP_CLASSES = {
    "segmentation": uid.SegmentationStorage,
    "overlay": uid.SecondaryCaptureImageStorage,
    "report": uid.ComprehensiveSRStorage,
}
_SERIES_NUMBERS = {"segmentation": 9001, "overlay": 9002, "report": 9003}
_PLACEHOLDER_PX = 8
_SHORT_NOTICE = "Automated, for research; does not exclude glaucoma"

# Every object copies these verbatim from the photograph, or the PACS stores it in another study.
_ALWAYS_COPIED = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate",
    "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
_COPIED_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")
_BUILD_TIME_KEYWORDS = (
    "ContributingEquipmentSequence", "DateOfSecondaryCapture", "TimeOfSecondaryCapture",
)  # fmt: skip
_TEXT_VRS = ("LO", "LT", "PN", "SH", "ST", "UC", "UT")


def build_datasets(report_data: ReportData) -> dict[str, Dataset]:
    """Return the objects by kind. A result without measurements has no Segmentation."""
    source = _build_placeholder(report_data)
    datasets: dict[str, Dataset] = {}
    if report_data.version.has_measurements:
        datasets["segmentation"] = _build_segmentation(report_data, source)
    datasets["overlay"] = _build_overlay(report_data, source)
    datasets["report"] = hd.sr.ComprehensiveSR(
        evidence=[source],
        content=build_measurement_report(report_data, source),
        is_complete=True,
        **_get_identifiers("report", report_data.version),
    )
    for kind, dataset in datasets.items():
        _describe_dataset(dataset, kind, report_data)
        _assign_to_study(dataset, report_data, source)
    return datasets


def _build_placeholder(report_data: ReportData) -> Dataset:
    """Return a source that highdicom accepts: it rejects Ophthalmic Photography and bad names."""
    source = Dataset()
    for keyword in _ALWAYS_COPIED:
        _set_unvalidated(source, keyword, None)
    source.SOPClassUID = uid.SecondaryCaptureImageStorage
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        # A backslash would make it a list of values.
        source_uid = report_data.source.get(keyword, "").partition("\\")[0]
        _set_unvalidated(source, keyword, source_uid or report_data.version.derive_uid(keyword))
    source.Rows = source.Columns = _PLACEHOLDER_PX
    return source


def _get_identifiers(kind: str, version: ReportVersion) -> dict[str, Any]:
    return {
        "series_instance_uid": version.derive_uid(f"{kind} series"),
        "series_number": _SERIES_NUMBERS[kind],
        "sop_instance_uid": version.derive_uid(kind),
        "instance_number": version.number,
        "manufacturer": MODEL_NAME,
        "manufacturer_model_name": MODEL_NAME,
        "software_versions": get_software_version(),
    }


def _rasterise_masks(result: PhotographResult) -> np.ndarray:
    """Return (2, rows, columns): the whole disc, and the cup within it."""
    disc, cup = result.disc, result.cup_in_disc
    assert disc is not None
    assert cup is not None
    masks = np.zeros((2, result.height_px or 0, result.width_px or 0), bool)
    left, top = np.maximum(np.floor(disc.min(axis=0)), 0).astype(int)
    right, bottom = np.ceil(disc.max(axis=0)).astype(int) + 1
    window = masks[:, top:bottom, left:right]
    window[0] = geometry.fill_contour(disc, window.shape[1:], (left, top))
    window[1] = geometry.fill_contour(cup, window.shape[1:], (left, top)) & window[0]
    return masks


def _build_segmentation(report_data: ReportData, source: Dataset) -> Dataset:
    algorithm = hd.AlgorithmIdentificationSequence(
        name=MODEL_NAME,
        family=codes.cid7162.ArtificialIntelligence,
        version=get_software_version(),
        parameters=report_data.parameters or None,
    )
    segments = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=label,
            segmented_property_category=codes.SCT.AnatomicalStructure,
            segmented_property_type=structure,
            algorithm_type="SEMIAUTOMATIC" if report_data.result.person else "AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=hd.color.CIELabColor.from_rgb(*rgb),
        )
        for number, label, structure, rgb in (
            (1, "Optic disc", concepts.DISC, overlay.DISC_RGB),
            (2, "Optic cup", concepts.CUP, overlay.CUP_RGB),
        )
    ]
    dataset = hd.seg.Segmentation(
        source_images=[source],
        pixel_array=np.ones((1, _PLACEHOLDER_PX, _PLACEHOLDER_PX, 2), np.uint8),
        segmentation_type="BINARY",
        segment_descriptions=segments,
        device_serial_number="0",
        content_label="OPTIC_DISC",
        content_description=_SHORT_NOTICE,
        **_get_identifiers("segmentation", report_data.version),
    )
    # highdicom's checks of a full-size mask cost more than measuring the photograph did.
    masks = _rasterise_masks(report_data.result)
    dataset.Rows, dataset.Columns = masks.shape[1:]
    bits = np.packbits(masks, bitorder="little").tobytes()
    dataset.PixelData = bits + bytes(len(bits) % 2)
    # highdicom generates this UID randomly.
    for item in (*dataset.DimensionOrganizationSequence, *dataset.DimensionIndexSequence):
        item.DimensionOrganizationUID = report_data.version.derive_uid("dimensions")
    # A photograph has no plane. Viewers assume this one, and require its Segmentation to match.
    plane = Dataset()
    plane.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    dataset.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence = [plane]
    _copy_lossy_compression(dataset, report_data)
    return dataset


def _copy_lossy_compression(dataset: Dataset, report_data: ReportData) -> None:
    if report_data.source.get("LossyImageCompression") == "01":
        dataset.LossyImageCompression = "01"
        for keyword in ("LossyImageCompressionRatio", "LossyImageCompressionMethod"):
            _copy_if_valid(dataset, keyword, report_data)


def _build_overlay(report_data: ReportData, source: Dataset) -> Dataset:
    dataset = hd.sc.SCImage(
        pixel_array=overlay.render_overlay(report_data),
        photometric_interpretation="RGB",
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),
        study_instance_uid=source.StudyInstanceUID,
        **_get_identifiers("overlay", report_data.version),
    )
    dataset.Laterality = report_data.result.eye
    dataset.BodyPartExamined = "EYE"
    # It is drawn on the stored JPEG previews, so it is lossy even if the photograph is not.
    dataset.LossyImageCompression = "01" if report_data.previews else "00"
    _copy_lossy_compression(dataset, report_data)
    # The added text names no patient, but the photograph may, so copy its value or omit it.
    if (burned_in := report_data.source.get("BurnedInAnnotation", "").upper()) in ("YES", "NO"):
        dataset.BurnedInAnnotation = burned_in
    dataset.SourceImageSequence = [_build_reference(source.SOPClassUID, source.SOPInstanceUID)]
    return dataset


def _describe_dataset(dataset: Dataset, kind: str, report_data: ReportData) -> None:
    """Set the description, the time of issue and the references to replaced versions."""
    version = report_data.version
    for prefix in ("Content", "InstanceCreation", "Series"):
        setattr(dataset, f"{prefix}Date", f"{version.issued_at:%Y%m%d}")
        setattr(dataset, f"{prefix}Time", f"{version.issued_at:%H%M%S}")
    dataset.TimezoneOffsetFromUTC = f"{version.issued_at:%z}"[:5]
    for keyword in _BUILD_TIME_KEYWORDS:
        dataset.pop(keyword, None)
    suffix = f" v{version.number}" if report_data.replaces else ""
    state = "" if version.has_measurements else " not assessed"
    dataset.SeriesDescription = f"Optic disc {kind}{suffix}{state} (automated, research)"
    if kind != "report":
        dataset.ImageComments = f"{report_data.headline} {report_data.remarks} {NOTICE}"
        dataset.PatientOrientation = None
        _copy_if_valid(dataset, "PatientOrientation", report_data)

    replaced = [
        old for old in report_data.replaces if old.has_measurements or kind != "segmentation"
    ]
    references = [
        _build_reference(SOP_CLASSES[kind], old.derive_uid(kind), concepts.REPLACED)
        for old in replaced
    ]
    series = [Dataset() for _ in replaced]
    for item, old, reference in zip(series, replaced, references, strict=True):
        item.SeriesInstanceUID = old.derive_uid(f"{kind} series")
        if kind == "report":
            item.ReferencedSOPSequence = [reference]
        else:
            item.ReferencedInstanceSequence = [
                _build_reference(SOP_CLASSES[kind], old.derive_uid(kind))
            ]
    if replaced and kind == "report":
        study = Dataset()
        study.StudyInstanceUID, study.ReferencedSeriesSequence = dataset.StudyInstanceUID, series
        dataset.PredecessorDocumentsSequence = [study]
    elif replaced:
        dataset.ReferencedInstanceSequence = references
        if kind == "segmentation":
            dataset.ReferencedSeriesSequence.extend(series)


def _assign_to_study(dataset: Dataset, report_data: ReportData, placeholder: Dataset) -> None:
    source = report_data.source
    for keyword in (*_ALWAYS_COPIED, *(source.keys() & _COPIED_IF_PRESENT)):
        _set_unvalidated(dataset, keyword, source.get(keyword))

    texts = []

    def visit_element(item: Dataset, element: DataElement) -> None:
        if element.VR in _TEXT_VRS:
            texts.append(str(element.value))
        elif (
            element.keyword == "ReferencedSOPInstanceUID"
            and element.value == placeholder.SOPInstanceUID
        ):
            _set_unvalidated(
                item, "ReferencedSOPClassUID", source.get("SOPClassUID", placeholder.SOPClassUID)
            )

    dataset.walk(visit_element)
    if report_data.get_count("NumberOfFrames") > 1:
        dataset.walk(_set_frame_number)
    # Many older PACS do not support UTF-8.
    dataset.SpecificCharacterSet = "ISO_IR 100" if max("".join(texts)) <= "\xff" else "ISO_IR 192"


def _set_frame_number(item: Dataset, element: DataElement) -> None:
    """Only references to pixel data take a frame number. Evidence sequences do not."""
    is_image_item = element.keyword == "ReferencedSOPSequence" and item.get("ValueType") == "IMAGE"
    if is_image_item or element.keyword == "SourceImageSequence":
        for reference in element.value:
            reference.ReferencedFrameNumber = 1


def _build_reference(sop_class: str, sop_instance: str, purpose: Code | None = None) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, sop_instance
    if purpose:
        item.PurposeOfReferenceCodeSequence = [hd.sr.CodedConcept.from_code(purpose)]
    return item


def _set_unvalidated(dataset: Dataset, keyword: str, text: str | None) -> None:
    """Set `text` even if it violates the standard: the PACS identifies the study by it."""
    vr = dictionary_VR(keyword)
    if text and vr not in _TEXT_VRS:
        # Dates, codes and UIDs have no character set.
        text = text.encode("ascii", "replace").decode()
    dataset.add(DataElement(keyword, vr, text, validation_mode=config.IGNORE))


def _copy_if_valid(dataset: Dataset, keyword: str, report_data: ReportData) -> None:
    """Copy an optional descriptive attribute from the photograph, unless it is invalid."""
    if text := report_data.source.get(keyword):
        vr = dictionary_VR(keyword)
        with suppress(ValueError):
            for value in text.split("\\"):
                validate_value(vr, value, config.RAISE)
            setattr(dataset, keyword, text)
