"""The query parameters that filter the worklist and the lists of patients, visits and eyes."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from opticdisc.shared.dates import strip_time
from opticdisc.shared.store.worklist import MAX_DATE, MIN_DATE, SAMPLE

Status = Literal[
    "open",
    "decided",
    "drafts",
    "sample",
    "all",
    "review",
    "ungradable",
    "failed",
    "pending",
    "measured",
    "skipped",
]
Flag = Literal["above_limit", "borderline", "not_assessed", "below_limit"]
_ReferralStatus = Literal["open", "sent", "closed"]
_FILTER_FIELDS = ("flag", "since", "until", "patient", "patient_id")


def _parse_date(text: Any) -> date:
    try:
        parsed = date.fromisoformat(strip_time(str(text).strip()))
    except ValueError:
        raise ValueError("that is no date; write it as 2024-03-04 or 20240304") from None
    if not MIN_DATE <= parsed <= MAX_DATE:
        raise ValueError(
            f"the year {parsed.year} cannot be right; write it in full, as in 2024-03-04"
        )
    return parsed


_Date = Annotated[date, BeforeValidator(_parse_date)]
PatientText = Annotated[str, Field(max_length=256, pattern=r"^[^\x00]*$")]


class Filter(BaseModel):
    status: Status = Field(
        default="open",
        description="`open` awaits a grader: `review`, and `ungradable` that no person has "
        "confirmed. `decided` is what graders did, the latest first. `drafts` has your unsaved "
        "drawings. `sample` is the random draw that is still to be outlined, and takes no filter.",
    )
    flag: Flag | None = None
    since: _Date | None = Field(
        default=None,
        description="The first day: of taking, else of arrival. `2024-03-04` or `20240304`.",
    )
    until: _Date | None = Field(default=None, description="The last day.")
    patient_id: PatientText = Field(default="", description="Exactly this patient.")
    patient: PatientText = Field(
        default="",
        description="A patient's id; if nobody has it, part of an id, a name or a file's name.",
    )
    after: str = Field(
        default="",
        pattern=r"^(\d_\d{1,18}(\.\d+)?(e-\d+)?_\d{1,18})?$",
        description="The `next` of the page before.",
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {name: value for name, value in fields.items() if value not in ("", None)}
        # A filtered sample would no longer be a random one.
        if fields.get("status") == SAMPLE:
            return {name: value for name, value in fields.items() if name not in _FILTER_FIELDS}
        return fields

    @property
    def is_filtered(self) -> bool:
        return any(getattr(self, name) for name in _FILTER_FIELDS)


class PageFilter(Filter):
    """A page's position in the worklist. If `status` is empty, a filter searches all statuses."""

    status: Status = Field(default="")  # type: ignore[arg-type]
    # The latest decision id when the grader began. `/next` skips photographs graded after it.
    begun: int | None = Field(default=None, ge=0, lt=2**63)

    @model_validator(mode="after")
    def _set_default_status(self) -> Self:
        self.status = self.status or ("all" if self.is_filtered else "open")
        return self


class _SummaryFilter(BaseModel):
    action: Literal["refer", "review", "retake", "routine", "under_care"] | None = None
    since: _Date | None = Field(
        default=None, description="The first day of the visit; for a patient, of the latest visit."
    )
    until: _Date | None = Field(default=None, description="The last day.")
    day: _Date | None = Field(
        default=None, exclude=True, description="Sets both `since` and `until`."
    )
    patient: PatientText = Field(
        default="", description="A patient's id; if nobody has it, part of an id."
    )
    order: Literal["cdr"] | None = Field(default=None, description="The largest CDR first.")
    start: int = Field(default=0, ge=0, lt=2**31, description="How many rows to skip.")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value not in ("", None)}

    @model_validator(mode="after")
    def _expand_day(self) -> Self:
        if self.day:
            if {self.since, self.until} - {None, self.day}:
                raise ValueError("give either day, or since and until")
            self.since = self.until = self.day
        return self


class VisitListQuery(_SummaryFilter):
    limit: int = Field(default=100, ge=1, le=500)


class PatientListQuery(VisitListQuery):
    referral: _ReferralStatus | None = None


class ListFilter(_SummaryFilter):
    """A page of any list of summaries."""

    referral: _ReferralStatus | None = None
    flag: Flag | None = None
    change: Literal["larger", "smaller", "other_eye", "not_comparable", "stable"] | None = None
    # Limits to simulate; the policy is not changed.
    capacity: PatientText = ""
    cdr_limit: float | None = Field(default=None, ge=0, le=1)
