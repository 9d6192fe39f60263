"""Searching a PACS for photographs, by C-FIND in the Study Root model."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, timedelta

from pydicom import Dataset
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.status import STATUS_PENDING, code_to_category

from opticdisc.orchestrator.pacs.client import Client, NodeUnavailableError
from opticdisc.orchestrator.pacs.storage import (
    OUT_OF_RESOURCES,
    SUCCESS,
    build_dataset,
    may_be_photograph,
)
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.images.dicom_header import get_text
from opticdisc.shared.metadata import normalise_dicom_date

_FIND_CLASS = "1.2.840.10008.5.1.4.1.2.2.1"
# Some archives end a response that reaches their limit with one of these. Others report success.
_TRUNCATED_STATUSES = (OUT_OF_RESOURCES, 0xFE00)
# A response with fewer matches is assumed to be complete.
_MIN_MATCH_LIMIT = 10
_NON_IMAGE_MODALITIES = frozenset({"SR", "SEG", "PR", "KO"})


class RequestRefusedError(OpticDiscError):
    """The PACS answered one request with a failure status. Others may still succeed."""


@dataclass(frozen=True, kw_only=True)
class StudyFilter:
    patient_id: str = ""
    issuer: str = ""
    # Inclusive limits of the Study Date.
    since: date | None = None
    until: date | None = None


@dataclass(frozen=True, kw_only=True)
class Study:
    uid: str
    patient_id: str
    issuer: str
    study_date: date | None
    may_have_photographs: bool

    def has_patient_id(self, patient_id: str) -> bool:
        """A response drops, or replaces with "?", what the PACS's character set cannot encode."""
        remainder = self.patient_id
        for character in patient_id:
            if remainder.startswith(character if character.isascii() else (character, "?")):
                remainder = remainder[1:]
            elif character.isascii():
                return False
        return not remainder


@dataclass(frozen=True, kw_only=True)
class StudyList:
    # Newest first.
    studies: list[Study]
    # False if the PACS has more matches in one day than it returns.
    is_complete: bool


@dataclass(frozen=True, kw_only=True)
class Series:
    study: Study
    uid: str
    # By SOP Instance UID. A class is empty if the PACS does not return it.
    sop_classes: dict[str, str]


def find_studies(client: Client, study_filter: StudyFilter) -> StudyList:
    """Return the studies that may hold photographs.

    A PACS may silently truncate a response. Its limit is then the size of the first response, so
    every date range with that many matches is split.
    """
    studies: dict[str, Study] = {}
    ranges, match_limit, has_full_day, is_complete = [study_filter], 0, False, True
    with client.open_association([build_context(_FIND_CLASS)]) as association:
        while ranges:
            current = ranges.pop()
            matches, is_truncated = _find_studies_once(client, association, current)
            studies |= {study.uid: study for study in matches if study.uid}
            match_limit = match_limit or max(len(matches), _MIN_MATCH_LIMIT)
            if is_truncated or len(matches) >= match_limit:
                ranges += (parts := _split_date_range(current, matches))
                has_full_day |= not parts
                is_complete &= bool(parts) or not is_truncated
    selected = [study for study in studies.values() if _is_selected(study, study_filter)]
    return StudyList(
        studies=sorted(selected, key=lambda study: study.study_date or date.min, reverse=True),
        is_complete=is_complete and not (has_full_day and len(studies) > match_limit),
    )


def find_series(client: Client, study: Study) -> list[Series]:
    """Return the series of `study`, each with only the instances that may be photographs."""
    with client.open_association([build_context(_FIND_CLASS)]) as association:

        def find_all(level: str, **keys: str) -> list[Dataset]:
            matches, is_truncated = _send_query(
                client, association, level, StudyInstanceUID=study.uid, **keys
            )
            if is_truncated:
                raise RequestRefusedError(f"it truncated a C-FIND response at the {level} level")
            return matches

        def iter_instances(series_uid: str) -> Iterator[tuple[str, str]]:
            keys = {"SeriesInstanceUID": series_uid, "SOPInstanceUID": "", "SOPClassUID": ""}
            for match in find_all("IMAGE", **keys):
                sop_class = get_text(match, "SOPClassUID")
                uid = get_text(match, "SOPInstanceUID")
                if uid and may_be_photograph(SOPClassUID=sop_class):
                    yield uid, sop_class

        keys = {"SeriesInstanceUID": "", "Modality": "", "ManufacturerModelName": ""}
        return [
            Series(study=study, uid=uid, sop_classes=dict(iter_instances(uid)))
            for match in find_all("SERIES", **keys)
            if (uid := get_text(match, "SeriesInstanceUID"))
            and _is_photograph_modality(get_text(match, "Modality"))
            and may_be_photograph(ManufacturerModelName=get_text(match, "ManufacturerModelName"))
        ]


def _is_selected(study: Study, study_filter: StudyFilter) -> bool:
    # A PACS may ignore case, and treats * and ? as wildcards.
    if study_filter.patient_id and not study.has_patient_id(study_filter.patient_id):
        return False
    has_other_issuer = study_filter.issuer and study.issuer not in ("", study_filter.issuer)
    return study.may_have_photographs and not has_other_issuer


def _is_photograph_modality(modality: str) -> bool:
    return modality not in _NON_IMAGE_MODALITIES and may_be_photograph(Modality=modality)


def _split_date_range(current: StudyFilter, matches: list[Study]) -> list[StudyFilter]:
    """Return the ranges before, on and after the median date, or none for a single day."""
    since, until, day = current.since or date.min, current.until or date.max, timedelta(days=1)
    dates = [x.study_date for x in matches if x.study_date and since <= x.study_date <= until]
    if since == until or not dates:
        return []
    median = statistics.median_low(dates)
    parts = [replace(current, since=median, until=median)]
    if median > since:
        parts.append(replace(current, until=median - day))
    if median < until:
        parts.append(replace(current, since=median + day))
    return parts


def _find_studies_once(
    client: Client, association: Association, study_filter: StudyFilter
) -> tuple[list[Study], bool]:
    limits = [
        limit.isoformat().replace("-", "") if limit else ""
        for limit in (study_filter.since, study_filter.until)
    ]
    matches, is_truncated = _send_query(
        client,
        association,
        "STUDY",
        StudyInstanceUID="",
        StudyDate="-".join(limits) if any(limits) else "",
        PatientID=study_filter.patient_id,
        IssuerOfPatientID="",
        ModalitiesInStudy="",
    )
    studies = [
        Study(
            uid=get_text(match, "StudyInstanceUID"),
            patient_id=get_text(match, "PatientID"),
            issuer=get_text(match, "IssuerOfPatientID"),
            study_date=normalise_dicom_date([get_text(match, "StudyDate")]),
            may_have_photographs=any(
                map(_is_photograph_modality, get_text(match, "ModalitiesInStudy").split("\\"))
            ),
        )
        for match in matches
    ]
    return studies, is_truncated


def _send_query(
    client: Client, association: Association, level: str, **keys: str
) -> tuple[list[Dataset], bool]:
    """Return the matches, and whether the PACS reported that it truncated them."""
    identifier = build_dataset({"QueryRetrieveLevel": level, **keys})
    if not "".join(keys.values()).isascii():
        identifier.SpecificCharacterSet = "ISO_IR 192"
    matches, status = [], None
    if association.is_established:
        for response, match in association.send_c_find(identifier, _FIND_CLASS):
            status = response.get("Status")
            if match and status and code_to_category(status) == STATUS_PENDING:
                matches.append(match)
    if status is None:
        raise NodeUnavailableError(
            client.node, f"it aborted a C-FIND; check that it allows {client.ae_title} to query"
        )
    if status != SUCCESS and not (matches and status in _TRUNCATED_STATUSES):
        raise RequestRefusedError(f"it refused a C-FIND with status {status:04X}")
    return matches, status != SUCCESS
