"""The content of the structured report: TID 1500, with a group structured as in TID 2120."""

from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from opticdisc.orchestrator.pacs import concepts
from opticdisc.orchestrator.pacs.report_data import NOTICE, ReportData
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.images.dicom_header import MODEL_NAME
from opticdisc.shared.version import get_software_version


def build_measurement_report(report_data: ReportData, source: Dataset) -> Any:
    device = hd.sr.DeviceObserverIdentifyingAttributes(
        uid=uid.generate_uid(entropy_srcs=[MODEL_NAME]), name=MODEL_NAME
    )
    groups = [_build_result_group(report_data, source)]
    if report_data.version.has_measurements:
        disc, cup = report_data.result.disc, report_data.result.cup_in_disc
        for structure, contour in ((concepts.DISC, disc), (concepts.CUP, cup)):
            assert contour is not None
            groups.append(_build_contour_group(report_data, source, structure, contour))
    report = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=concepts.FUNDUS_PHOTOGRAPHY,
        imaging_measurements=groups,
        title=codes.DCM.ImagingMeasurementReport,
    )
    # The template puts it just before the measurements, which come last.
    content = report[0].ContentSequence
    content.insert(len(content) - 1, _build_image_library(source))
    return report


def _build_image_library(source: Dataset) -> Any:
    """highdicom's `ImageLibrary` would describe the placeholder source, not the photograph."""
    item: Any = hd.sr.ImageContentItem(
        codes.SCT.Source, source.SOPClassUID, source.SOPInstanceUID, relationship_type="CONTAINS"
    )
    for name in (codes.DCM.ImageLibraryGroup, codes.DCM.ImageLibrary):
        inner, item = item, hd.sr.ContainerContentItem(name, relationship_type="CONTAINS")
        item.ContentSequence = [inner]
    return item


def _build_result_group(report_data: ReportData, source: Dataset) -> Any:
    result = report_data.result
    measurements, evaluations = [], []
    if report_data.version.has_measurements:
        ratios = {
            concepts.VERTICAL_CDR: result.cdr,
            concepts.CDR_LOW: result.cdr_low,
            concepts.CDR_HIGH: result.cdr_high,
        }
        measurements = [
            hd.sr.Measurement(name=name, value=round(ratio, 3), unit=concepts.RATIO)
            for name, ratio in ratios.items()
            if ratio is not None
        ]
    else:
        evaluations = [hd.sr.QualitativeEvaluation(concepts.VERTICAL_CDR, concepts.NOT_ASSESSED)]
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=hd.sr.TrackingIdentifier(
            uid=uid.generate_uid(entropy_srcs=[source.SOPInstanceUID]), identifier="Optic disc"
        ),
        finding_sites=[_build_finding_site(result.eye)],
        algorithm_id=hd.sr.AlgorithmIdentification(
            name=MODEL_NAME,
            version=get_software_version(),
            parameters=[f"{name}={value}" for name, value in report_data.parameters.items()],
        ),
        measurements=measurements,
        qualitative_evaluations=evaluations,
        source_images=[
            hd.sr.SourceImageForMeasurementGroup(source.SOPClassUID, source.SOPInstanceUID)
        ],
    )
    content = group[0].ContentSequence
    content.append(_build_coordinates(report_data, source))
    if report_data.action:
        action = concepts.ACTIONS[report_data.action]
        content.append(hd.sr.CodeContentItem(concepts.ACTION, action, relationship_type="CONTAINS"))
    comments = (report_data.headline, report_data.remarks, report_data.recommendation, NOTICE)
    for text in filter(None, comments):
        content.append(hd.sr.TextContentItem(codes.DCM.Comment, text, relationship_type="CONTAINS"))
    return group


def _build_finding_site(laterality: str) -> Any:
    """TID 2120 requires left or right. Without one, the group is a plain TID 1501."""
    if laterality not in concepts.LATERALITIES:
        return hd.sr.FindingSite(concepts.DISC)
    return hd.sr.FindingSite(concepts.EYE, concepts.LATERALITIES[laterality], concepts.DISC)


def _build_coordinates(report_data: ReportData, source: Dataset) -> Any:
    """Return the disc's height as a line or, without measurements, the image's border.

    OHIF writes a group's measurements beside its coordinates, and fails on a group that has none.
    """
    disc = report_data.result.disc
    if report_data.version.has_measurements and disc is not None:
        (left, top), (right, bottom) = disc.min(axis=0), disc.max(axis=0)
        line = np.array([[(left + right) / 2, top], [(left + right) / 2, bottom]])
        points = _to_dicom_coordinates(line, report_data)
    else:
        points = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * report_data.size_px
    item: Any = hd.sr.ScoordContentItem(
        codes.DCM.SourceOfMeasurement, "POLYLINE", points, relationship_type="CONTAINS"
    )
    item.ContentSequence = [_build_region_source(source)]
    return item


def _build_contour_group(
    report_data: ReportData, source: Dataset, structure: Code, contour: Contour
) -> Any:
    polyline = _to_dicom_coordinates(np.vstack([contour, contour[:1]]), report_data)
    return hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=hd.sr.TrackingIdentifier(
            uid=uid.generate_uid(entropy_srcs=[source.SOPInstanceUID, structure.value]),
            identifier=f"{structure.meaning} outline",
        ),
        referenced_region=hd.sr.ImageRegion("POLYLINE", polyline, _build_region_source(source)),
        finding_sites=[hd.sr.FindingSite(structure)],
    )


def _build_region_source(source: Dataset) -> Any:
    return hd.sr.SourceImageForRegion(source.SOPClassUID, source.SOPInstanceUID)


def _to_dicom_coordinates(points_xy_px: Contour, report_data: ReportData) -> Contour:
    """Move the origin from the first pixel's centre to its corner."""
    return np.clip(points_xy_px + 0.5, 0, report_data.size_px)
