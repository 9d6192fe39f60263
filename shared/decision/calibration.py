"""A grader group's bias, as a linear correction of the methods' consensus contours."""

import tomllib
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from opticdisc.shared.decision.policy_table import Method, PolicyTable
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.shared.domain.nerve_head import compute_vertical_cdr
from opticdisc.shared.domain.records import Contour

_Factor = Annotated[float, Field(ge=0.5, le=2)]
# The range of CDRs to which a cup can be scaled.
_CDR_LIMITS = (0.02, 0.98)
_CDR_TOLERANCE = 2e-5
_MAX_ITERATIONS = 40


class GraderCalibration(PolicyTable):
    """The policy's `[habit]` table. The defaults are the identity, which gives the consensus."""

    # The ratio of the graders' disc height to each method's.
    disc_scale: dict[Method, _Factor] = Field(default_factory=dict)
    # An additional factor on the width only.
    disc_widening: _Factor = 1.0
    # The graders' CDR is this linear function of the consensus CDR.
    cup_intercept: Annotated[float, Field(ge=-0.5, le=0.5)] = 0.0
    cup_slope: _Factor = 1.0
    cup_widening: _Factor = 1.0

    def get_disc_scale(self, method: str) -> float:
        return self.disc_scale.get(method, 1.0)

    def convert_consensus_cdr(self, consensus_cdr: Any) -> Any:
        return self.cup_intercept + self.cup_slope * consensus_cdr

    def convert_cdr(self, cdr: float, source: GraderCalibration) -> float:
        """Convert a CDR of the network's cup from the calibration `source` to this one."""
        return float(self.convert_consensus_cdr((cdr - source.cup_intercept) / source.cup_slope))

    def calibrate_cdr(self, method: str, stored_cdr: Any, cup_is_supplied: Any) -> Any:
        """Return the calibrated CDR in the disc of `method`. A supplied cup is not scaled."""
        if self == CONSENSUS:
            return stored_cdr
        scale = self.get_disc_scale(method)
        network_cdr = self.convert_consensus_cdr(
            stored_cdr * self.get_disc_scale(CUP_METHOD) / scale
        )
        return np.clip(np.where(cup_is_supplied, stored_cdr / scale, network_cdr), *_CDR_LIMITS)

    def calibrate_disc(self, method: str, contour: Contour) -> Contour:
        scale = self.get_disc_scale(method)
        if scale == self.disc_widening == 1:
            return contour
        return _scale_contour(contour, scale * self.disc_widening, scale)

    def calibrate_cup(
        self, contour: Contour, disc: Contour, cdr: float, *, is_supplied: bool
    ) -> Contour:
        """Return the cup `contour`, scaled to give exactly `cdr` within `disc`."""
        if self == CONSENSUS:
            return contour
        widening, factor = 1.0 if is_supplied else self.cup_widening, 1.0
        # One iteration suffices, unless the disc clips the cup.
        for _ in range(_MAX_ITERATIONS):
            cup = (
                contour
                if factor == widening == 1
                else _scale_contour(contour, factor * widening, factor)
            )
            actual_cdr = compute_vertical_cdr(disc, cup)
            if abs(actual_cdr - cdr) < _CDR_TOLERANCE:
                break
            factor *= cdr / max(actual_cdr, 1e-3)
        return cup


CONSENSUS = GraderCalibration()


@lru_cache(maxsize=64)
def parse_calibration(policy_toml: str | None) -> GraderCalibration:
    """Return the calibration of a stored policy."""
    return GraderCalibration.model_validate(tomllib.loads(policy_toml or "").get("habit", {}))


def _scale_contour(contour: Contour, x_factor: float, y_factor: float) -> Contour:
    centre_xy_px = geometry.get_centre_xy_px(contour)
    return (centre_xy_px + (contour - centre_xy_px) * (x_factor, y_factor)).astype(np.float32)
