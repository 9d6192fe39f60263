"""The content of one result's DICOM objects, and loading it from the store."""

import hashlib
import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo

from opticdisc.orchestrator.pacs.scheduling import issue_report
from opticdisc.orchestrator.screening.actions import EYE_NAMES
from opticdisc.orchestrator.screening.reports import is_reportable
from opticdisc.shared.domain.statuses import FAILED, MEASURED, REVIEW, SKIPPED
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import outbox, patients, photographs, preparations, result_reader
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.patients import Patient
from opticdisc.shared.store.preparations import Previews

NOTICE = "Automated result, for research use only. It does not exclude glaucoma."
# These replace a stored reason, which may quote an uncertain CDR or instruct the operator.
_CAUSES_BY_STATUS = {
    REVIEW: "it awaits review by a person",
    MEASURED: "no cup was found",
    FAILED: "it could not be processed, for a technical reason",
    SKIPPED: "this only withdraws an earlier result",
}


@dataclass(frozen=True, kw_only=True)
class ReportVersion:
    """One version of a result. Its objects have the same UIDs whenever they are built."""

    number: int
    uid_seed: str
    issued_at: datetime
    has_measurements: bool

    def derive_uid(self, purpose: str) -> str:
        digest = hashlib.sha256(f"{self.uid_seed} {purpose}".encode()).digest()
        return f"2.25.{uuid.UUID(bytes=digest[:16], version=4).int}"


@dataclass(frozen=True, kw_only=True)
class ReportData:
    version: ReportVersion
    # Oldest first.
    replaces: tuple[ReportVersion, ...] = ()
    result: PhotographResult
    # The photograph's attributes by keyword, with any correction of the patient.
    source: Mapping[str, str]
    # The visit's recommendation at the time of issue. See `get_visit_action`; it may be empty.
    action: str = ""
    action_reason: str = ""
    # None if the photograph could not be decoded, or was discarded.
    previews: Previews | None = None

    @property
    def size_px(self) -> tuple[int, int]:
        """The photograph's width and height; its header's if it could not be decoded."""
        width_px = self.result.width_px or self.get_count("Columns")
        return width_px, self.result.height_px or self.get_count("Rows")

    def get_count(self, keyword: str) -> int:
        """Return the source attribute `keyword`, or 1 unless it is a positive integer."""
        text = self.source.get(keyword, "")
        return int(text) if text.isdecimal() and int(text) else 1

    @property
    def parameters(self) -> dict[str, str]:
        """The method, models and policy that produced the result."""
        names = ("method", "model_version", "cup_source", "cup_model_version", "policy")
        return {name: value for name in names if (value := getattr(self.result, name))}

    @property
    def headline(self) -> str:
        result = self.result
        if not self.version.has_measurements:
            cause = _CAUSES_BY_STATUS.get(result.status, result.reason or result.status)
            return f"Not assessed: {cause}."
        interval = ""
        if result.cdr_low is not None and result.cdr_high is not None:
            interval = f" (90% interval {result.cdr_low:.2f} to {result.cdr_high:.2f})"
        return f"Vertical cup-to-disc ratio {result.cdr:.2f}{interval}."

    @property
    def recommendation(self) -> str:
        """Dated, since the other eye may arrive later and the visit's newest report prevails."""
        if not self.action:
            return ""
        issue_time = f"{self.version.issued_at:%Y-%m-%d %H:%M}"
        text = f"Action for the patient, as of {issue_time}: {self.action}. {self.action_reason}"
        return text.strip()

    @property
    def remarks(self) -> str:
        remarks = [f"{EYE_NAMES[self.result.eye].capitalize()}."]
        if self.result.person:
            remarks.append("Settled by a person.")
        if self.replaces:
            issue_time = f"{self.replaces[-1].issued_at:%Y-%m-%d %H:%M}"
            remarks.append(f"Replaces the result of {issue_time}, which is withdrawn.")
        return " ".join(remarks)


def issue_report_data(store: Store, photograph_id: int) -> ReportData | None:
    """Issue the photograph's current result. None if `issue_report` returns no report."""
    if not (issued := issue_report(store, photograph_id)):
        return None
    report = issued[-1]
    with store.read() as connection:
        history = result_reader.list_history(connection, photograph_id)
        results = {result.decision_id: result for result in history}
        photograph = photographs.get_metadata(connection, photograph_id)
        if photograph is None or report.decision_id not in results:
            return None
        previews = preparations.get_photograph_previews(connection, photograph_id)
        if results[report.decision_id].status == SKIPPED:
            # The PACS has this UID under the kept instance's patient, who may be another person.
            kept_id = outbox.find_kept_instance_id(connection, photograph_id)
            if kept_id and (kept := photographs.get_metadata(connection, kept_id)):
                photograph, previews = kept, None
                report = report._replace(patient_id=kept.patient_id, patient_name=kept.patient_name)
        patient = patients.find_patient(connection, report.patient_id)
    source = _apply_patient_correction(json.loads(photograph.dicom_json), report, patient)
    zone = _parse_time_zone(source)
    return ReportData(
        version=_to_version(report, results, zone),
        replaces=tuple(_to_version(previous, results, zone) for previous in issued[:-1]),
        result=results[report.decision_id],
        source=source,
        action=report.action,
        action_reason=report.action_reason,
        previews=previews,
    )


def _parse_time_zone(source: Mapping[str, str]) -> tzinfo | None:
    """Return the photograph's time zone. None means the local one."""
    with suppress(ValueError):
        return datetime.strptime(source.get("TimezoneOffsetFromUTC", ""), "%z").tzinfo
    return None


def _to_version(
    report: outbox.IssuedReport,
    results: Mapping[int | None, PhotographResult],
    zone: tzinfo | None,
) -> ReportVersion:
    return ReportVersion(
        number=report.number,
        uid_seed=report.uid_seed,
        # One offset applies to all of an object's times, the study's included.
        issued_at=datetime.fromtimestamp(report.created_at, UTC).astimezone(zone),
        has_measurements=is_reportable(results[report.decision_id]),
    )


def _apply_patient_correction(
    source: dict[str, str], report: outbox.IssuedReport, patient: Patient | None
) -> dict[str, str]:
    patient_id = patient.issued_id if patient else report.patient_id
    issuer = patient.issuer if patient else ""
    has_other_issuer = issuer and source.get("IssuerOfPatientID", issuer) != issuer
    if source.get("PatientID", patient_id) != patient_id or has_other_issuer:
        # The patient was corrected, so the header's birth date and sex are another person's.
        source.pop("PatientBirthDate", None)
        source.pop("PatientSex", None)
        source |= {"IssuerOfPatientID": issuer} if issuer else {}
    return source | {"PatientID": patient_id, "PatientName": report.patient_name}
