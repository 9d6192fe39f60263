"""The two records of one photograph's result: the full one, and the narrow one for screening.

`decision.cascade.DecisionBatch` holds many results as arrays.
"""

from dataclasses import dataclass, field
from datetime import date
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Self

from opticdisc.shared.decision.calibration import CONSENSUS, GraderCalibration
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.demographics import UNKNOWN_DEMOGRAPHICS, Demographics
from opticdisc.shared.domain.image_attributes import UNKNOWN_ATTRIBUTES, ImageAttributes
from opticdisc.shared.domain.measures import (
    MeasureContext,
    complete_measures,
    describe_laterality_conflict,
    measure_contours,
)
from opticdisc.shared.domain.method_names import CUP_METHOD, SUPPLIED
from opticdisc.shared.domain.nerve_head import NerveHead
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.domain.statuses import FAILED, MEASURED, REVIEW
from opticdisc.shared.header import is_plausible_spacing
from opticdisc.shared.version import get_software_version


class GradingAction(StrEnum):
    ACCEPTED = "accepted"
    CHANGED = "changed"
    # Drew both contours from scratch, for the random sample.
    OUTLINED = "outlined"
    RESTORED = "restored"
    REJECTED = "rejected"
    POINTED = "pointed"


class EyeMeasurement(NamedTuple):
    """What screening needs of a photograph or a rejected file. See `PhotographResult`."""

    status: str
    cdr: float | None = None
    cdr_low: float | None = None
    cdr_high: float | None = None
    photograph_id: int | None = None
    patient_id: str = ""
    eye: str = ""
    acquisition_date: date | None = None
    visit_id: int | None = None
    person: str = ""
    decision_id: int | None = None
    doubt: float | None = None
    cup_source: str = ""

    # A flag does not depend on the fields from here to `crop_scale`.
    sort_date: date = date.min
    reason: str = ""
    quality: float | None = None
    cup_model_version: str = ""
    model_version: str = ""
    locator_version: str = ""
    iop_mmhg: float | None = None
    # `CropTransform.scale`, which identifies the crop that a registration was computed from.
    crop_scale: float | None = None

    calibration: GraderCalibration = CONSENSUS
    # L or R as the image shows it; empty if that is uncertain.
    eye_seen: str = ""
    demographics: Demographics = UNKNOWN_DEMOGRAPHICS
    # Set only for a rejected file, which has no photograph.
    file_id: int | None = None
    # A grader's decision that is previewed and not yet stored.
    is_draft: bool = False
    # `cdr` and `cdr_low` under the policy's calibration, if `apply_calibration` converted them.
    converted_cdrs: tuple[float, float | None] | None = None

    @property
    def is_graded(self) -> bool:
        return bool(self.person) or self.is_draft

    @property
    def calibrated_cdr(self) -> float | None:
        """The CDR that a policy's limits apply to."""
        return self.converted_cdrs[0] if self.converted_cdrs else self.cdr

    @property
    def calibrated_cdr_low(self) -> float | None:
        return self.converted_cdrs[1] if self.converted_cdrs else self.cdr_low

    def apply_calibration(self, target: GraderCalibration) -> Self:
        """Convert an accepted network cup to the calibration `target`. `fuse` converts the rest."""
        is_accepted = self.is_graded and self.cup_source == CUP_METHOD
        if not is_accepted or self.cdr is None or self.calibration == target:
            return self

        def convert_cdr(cdr: float) -> float:
            return min(1.0, max(0.0, target.convert_cdr(cdr, self.calibration)))

        cdr_low = None if self.cdr_low is None else convert_cdr(self.cdr_low)
        return self._replace(converted_cdrs=(convert_cdr(self.cdr), cdr_low))


@dataclass(frozen=True, kw_only=True)
class PhotographResult:
    """One decision on a photograph, with its inputs and the photograph's metadata."""

    # The decision. These fields are what `store.decisions` writes.
    status: str
    reason: str = ""
    photograph_id: int | None = None
    policy_id: int | None = None
    evidence_id: int | None = None
    method: str = ""
    confidence: float | None = None
    # The probability of a gross error in the disc or the CDR.
    doubt: float | None = None
    cdr: float | None = None
    cdr_low: float | None = None
    cdr_high: float | None = None
    stored_measures: dict[str, float | None] | None = None
    # True for a failure that a retry may fix, such as a crash.
    is_retryable: bool = False
    # Empty unless a person decided.
    person: str = ""
    drawn_disc: Contour | None = None
    drawn_cup: Contour | None = None
    grading_action: str = ""
    request_hash: str = ""
    is_sampled: bool = False

    # Assigned by the store.
    decision_id: int | None = None
    decided_at: float | None = None
    revision: int | None = None

    # The decision's inputs. The contours are uncalibrated; use `disc` and `cup`.
    policy: str = ""
    calibration: GraderCalibration = CONSENSUS
    newest_result_id: int | None = None
    method_disc: Contour | None = None
    network_cup: Contour | None = None
    supplied_cup_id: int | None = None
    supplied_cup: Contour | None = None
    # supplied, net or person; empty if there is no cup.
    cup_source: str = ""
    model_version: str = ""
    cup_model_version: str = ""
    locator_version: str = ""
    software_version: str = field(default_factory=get_software_version)
    attributes: ImageAttributes = UNKNOWN_ATTRIBUTES

    # The photograph.
    patient_id: str = ""
    visit_id: int | None = None
    study_uid: str = ""
    sop_instance_uid: str = ""
    acquisition_date: date | None = None
    eye: str = ""
    spacing_x_mm: float | None = None
    spacing_y_mm: float | None = None
    width_px: int | None = None
    height_px: int | None = None
    site: str = ""
    camera: str = ""
    photographer: str = ""

    @classmethod
    def from_crash(cls, photograph_id: int, step: str, cause: str) -> Self:
        reason = f"{step} failed ({cause}); try `opticdisc retry`"
        return cls(photograph_id=photograph_id, status=FAILED, reason=reason, is_retryable=True)

    @cached_property
    def disc(self) -> Contour | None:
        """The disc as it was drawn, or else the method's under the deciding calibration."""
        if self.status not in (MEASURED, REVIEW):
            return None
        if self.drawn_disc is not None or self.method_disc is None:
            return self.drawn_disc
        return self.calibration.calibrate_disc(self.method, self.method_disc)

    @cached_property
    def cup(self) -> Contour | None:
        """The cup likewise. It may extend beyond the disc; measures use `cup_in_disc`."""
        if self.drawn_cup is not None:
            return self.drawn_cup
        cup = {SUPPLIED: self.supplied_cup, CUP_METHOD: self.network_cup}.get(self.cup_source)
        if cup is None or self.disc is None or self.cdr is None:
            return cup
        return self.calibration.calibrate_cup(
            cup, self.disc, self.cdr, is_supplied=self.cup_source == SUPPLIED
        )

    @property
    def cup_in_disc(self) -> Contour | None:
        if self.disc is None or self.cup is None:
            return None
        return geometry.clip_contour(self.cup, self.disc)

    @property
    def has_implausible_spacing(self) -> bool:
        """A manifest's spacing is stored before the image's width is known."""
        spacing_mm, width_px = self.spacing_x_mm, self.width_px
        return bool(spacing_mm and width_px and not is_plausible_spacing(spacing_mm, width_px))

    @property
    def context(self) -> MeasureContext:
        is_implausible = self.has_implausible_spacing
        return MeasureContext(
            eye=self.eye,
            attributes=self.attributes,
            spacing_x_mm=None if is_implausible else self.spacing_x_mm,
            spacing_y_mm=None if is_implausible else self.spacing_y_mm,
        )

    @property
    def laterality_note(self) -> str:
        """Empty unless the image contradicts the eye's label."""
        if self.disc is None or not self.context.contradicts_label:
            return ""
        return describe_laterality_conflict(self.context, geometry.get_centre_xy_px(self.disc)[1])

    def get_measures(self) -> dict[str, float | None]:
        """Return every measure except the vertical CDR, which belongs to the decision."""
        if self.disc is None:
            return {}
        contour_measures = measure_contours(NerveHead(self.disc, self.cup), self.stored_measures)
        return complete_measures(contour_measures, self.context)

    def to_measurement(self) -> EyeMeasurement:
        return EyeMeasurement(
            **{name: value for name, value in vars(self).items() if name in EyeMeasurement._fields}
        )


def append_cup_rejection(reason: str, cup_rejection: str | None, status: str, person: str) -> str:
    """Append why a supplied cup was rejected, for as long as the photograph awaits review."""
    is_pending = cup_rejection and status == REVIEW and not person
    return f"{reason}: {cup_rejection}" if is_pending else reason
