"""The JSON API's bodies. Class names and docstrings are part of the released OpenAPI document."""

import datetime as dt
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, create_model

from opticdisc.orchestrator.export.results_csv import to_result_row
from opticdisc.orchestrator.web.worklist import Entry
from opticdisc.shared.domain.measures import MEASURES
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.header import MAX_TEXT_LENGTH
from opticdisc.shared.store.sessions import Draft

Points = list[tuple[float, float]]
_Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
_DrawnPoints = Annotated[
    list[tuple[_Coordinate, _Coordinate]], Field(min_length=8, max_length=4096)
]


def to_points(contour: Contour | None) -> Points | None:
    return None if contour is None else np.round(contour.astype(float), 3).tolist()


def _to_contour(points: Points | None) -> Contour | None:
    """Use float32, as the store does, so that a preview equals the stored result."""
    return None if points is None else np.array(points, np.float32)


_measure_fields: dict[str, Any] = {
    measure.name: (float | None, Field(description=f"{measure.label}.")) for measure in MEASURES
}
_Measures: Any = create_model("Measures", **_measure_fields)


class Result(_Measures):
    """One photograph. The numbers are those of its row in results.csv."""

    photograph_id: int | None = Field(description="Null for a file that was refused at intake.")
    file: str
    status: str = Field(description="pending, measured, review, ungradable, skipped or failed.")
    reason: str
    flag: str = Field(description="above_limit, borderline, below_limit or not_assessed.")
    patient_id: str
    eye: str
    eye_seen: str = Field(description="L or R as the picture shows it; empty if that is unsure.")
    date: dt.date | None
    quality: float | None = Field(description="From 0 to 1, of the disc region.")
    cdr: float | None = Field(description="The vertical cup-to-disc ratio.")
    cdr_low: float | None = Field(description="With cdr_high, its 90% interval.")
    cdr_high: float | None
    doubt: float | None = Field(description="The chance that the disc or the CDR is far off.")
    method: str
    confidence: float | None
    model_version: str
    policy: str
    cup_source: str
    decision_id: int | None = Field(description="Send this back with a decision.")
    reviewed_by: str = Field(description="Empty unless a person decided.")
    reviewed_at: str
    disc: Points | None = Field(description="[x, y] in the photograph's pixels. Null in a list.")
    cup: Points | None

    @classmethod
    def from_entry(cls, entry: Entry, *, include_contours: bool = True) -> Self:
        result = entry.result
        overrides = {
            "photograph_id": result.photograph_id,
            "file": entry.path,
            "flag": entry.flag_result.flag,
            "decision_id": result.decision_id,
            "disc": to_points(result.disc) if include_contours else None,
            "cup": to_points(result.cup_in_disc) if include_contours else None,
        }
        return cls.model_validate(to_result_row(result) | overrides)


class Submission(BaseModel):
    """A file that was sent in. Follow it by this id: two files can be one photograph."""

    file_id: int
    duplicate_of: str = Field(description="The file that brought this photograph first, if any.")
    result: Result


class Uploads(BaseModel):
    totals: dict[str, int] = Field(description="How many have each status.")
    without_patient: int
    files: list[Submission] = Field(description="The first 200.")


class Page(BaseModel):
    results: list[Result]
    next: str | None = Field(
        description="Pass it as `after` until it is null. With `flag`, a page may come short."
    )


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    decision_id: int = Field(description="The one that you saw. If it was replaced, you get 409.")


class OutlineChanges(BaseModel):
    model_config = _Request.model_config

    method: str | None = Field(
        None, max_length=64, pattern=r"^\w*$", description="Take this method's disc."
    )
    disc: _DrawnPoints | None = Field(None, description="[x, y] in the photograph's pixels.")
    cup: _DrawnPoints | None = Field(None, description="[x, y] in the photograph's pixels.")
    sampled: bool = Field(
        False,
        description="Both outlines were drawn afresh, for a photograph of the list `sample`.",
    )

    @property
    def draft(self) -> Draft:
        return Draft(method=self.method, disc=_to_contour(self.disc), cup=_to_contour(self.cup))


class Choice(OutlineChanges, _Request):
    """With no other field, this accepts the outlines as they are."""

    status: Literal["measured", "ungradable"] = "measured"
    restore: int | None = Field(
        None, ge=1, lt=2**63, description="Start from this earlier decision of the history."
    )


class Whose(BaseModel):
    """What a person says of a photograph. An empty field leaves that value as it is."""

    model_config = _Request.model_config

    patient_id: str = Field("", max_length=MAX_TEXT_LENGTH)
    eye: str = Field("", max_length=20, description="`L` or `R`.")
    date: str = Field("", max_length=40, description="`2024-03-04` or `20240304`.")


class Point(_Request):
    """Where the disc really is, in the photograph's pixels."""

    x_px: float
    y_px: float


class Preview(BaseModel):
    """What a choice would store."""

    cdr: float | None
    cdr_low: float | None
    cdr_high: float | None
    flag: str
    flag_reason: str
    other_eye_flag: str = Field(description="The other eye's new flag; empty if it stays.")
    warning: str = Field(description="What to know before saving; usually empty.")
    cup: Points | None = Field(description="The cup, held inside the disc.")


class HistoryEntry(BaseModel):
    decision_id: int
    what: str = Field(description="What was decided, in words.")
    can_be_restored: bool
    status: str
    cdr: float | None
    decided_by: str = Field(description="Empty unless a person decided.")
    decided_at: dt.datetime
