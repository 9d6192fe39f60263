"""The JSON API's bodies for patients, visits and referrals. They are in the OpenAPI document."""

import datetime as dt
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from opticdisc.orchestrator.review.referrals import MAX_NOTE_LENGTH
from opticdisc.orchestrator.web.filters import PatientText
from opticdisc.orchestrator.web.summary_lists import get_due_step
from opticdisc.shared.store.summaries import PatientSummary


class Visit(BaseModel):
    """A row of visits.csv."""

    patient_id: str
    date: dt.date | None = Field(description="Null if the photographs are undated.")
    action: str = Field(description="refer, review, retake, routine or under_care.")
    reason: str
    cdr_right: float | None
    cdr_left: float | None
    retake: str = Field(description="The eyes to photograph again: R, L, RL or empty.")


class Patient(Visit):
    """A row of patients.csv. The date and the CDRs are those of the latest visit."""

    referral: str = Field(description="open, sent or closed; empty if there never was one.")
    referral_date: dt.date | None = Field(description="When it reached that status.")
    next_due: dt.date | None = Field(description="After this day the patient is overdue.")
    due_for: str = Field(description="referral, outcome, review, retake, recall or empty.")

    @classmethod
    def from_summary(cls, summary: PatientSummary) -> Self:
        return cls(**summary._asdict(), due_for=get_due_step(summary))


class ListTotals(BaseModel):
    total: int = Field(description="How many rows pass the filters, on all pages.")
    stale_patients: int = Field(
        description="How many patients are still being updated. Unless it is 0, ask again."
    )
    without_patient: int = Field(description="How many photographs are on none of these lists.")


class PatientPage(ListTotals):
    results: list[Patient]


class VisitPage(ListTotals):
    results: list[Visit]


class ReferralEntry(BaseModel):
    """What a person recorded."""

    status: str = Field(description="open, sent, closed or cleared.")
    recorded_on: dt.date
    author: str
    outcome: str
    reason: str
    note: str


class ReferralRecord(BaseModel):
    patient: Patient
    revision: int = Field(description="Send this back with an entry.")
    history: list[ReferralEntry] = Field(description="The latest first.")


class ReferralRequest(BaseModel):
    """An entry settles only the photographs that are there now."""

    model_config = ConfigDict(extra="forbid")

    patient_id: PatientText
    revision: int = Field(description="The one that you saw. If the record changed, you get 409.")
    status: str = Field(
        description="`sent` or `closed`: the referral's progress. `open`: a grader refers. "
        "`cleared`: a grader finds nothing to act on."
    )
    outcome: str = Field(
        default="",
        description="With `closed`: glaucoma, suspect, normal, not_attended or cancelled.",
    )
    reason: str = Field(
        default="", description="With `open` or `cleared`: haemorrhage, notch or other."
    )
    note: str = Field(default="", max_length=MAX_NOTE_LENGTH)
