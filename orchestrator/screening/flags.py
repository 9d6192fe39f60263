"""An eye's flag, computed from its CDR and the other eye's.

Flags use the program's CDR scale, on which repeat photographs agree closely. The interval bounds
an unknown grader's deviation, so it applies only to a CDR that awaits review.
"""

from typing import NamedTuple

from opticdisc.shared.decision.policy import FlagLimits
from opticdisc.shared.domain.statuses import MEASURED
from opticdisc.shared.results import EyeMeasurement

# In descending order of urgency.
ABOVE_LIMIT, BORDERLINE, NOT_ASSESSED, BELOW_LIMIT = FLAGS = (
    "above_limit",
    "borderline",
    "not_assessed",
    "below_limit",
)
# The tables' precision. A value that rounds to a limit has reached it.
CDR_DECIMALS = 4


class FlagResult(NamedTuple):
    flag: str
    reason: str = ""
    # This eye's CDR minus the other's, where the other eye is `measured`.
    asymmetry: float | None = None


def get_cdr_for_limit(eye: EyeMeasurement) -> float | None:
    """Return the value that is compared with `cdr_limit`: the lower bound, if it awaits review."""
    cdr = eye.calibrated_cdr if eye.status == MEASURED else eye.calibrated_cdr_low
    return None if cdr is None else round(cdr, CDR_DECIMALS)


def flag_eye(
    limits: FlagLimits, eye: EyeMeasurement, other_eye: EyeMeasurement | None = None
) -> FlagResult:
    """Turn a CDR into a flag.

    A CDR that awaits review never clears an eye. Asymmetry flags only the larger cup.
    """
    if (cdr := eye.calibrated_cdr) is None or (cdr_for_limit := get_cdr_for_limit(eye)) is None:
        return FlagResult(NOT_ASSESSED, "there is no CDR")
    by_asymmetry = flag_asymmetry(limits, eye, other_eye)
    if cdr_for_limit >= limits.cdr_limit:
        flag, reason = ABOVE_LIMIT, _describe_cdr(limits, cdr, "reaches")
    elif by_asymmetry.flag == ABOVE_LIMIT:
        flag, reason = by_asymmetry[:2]
    elif round(cdr + limits.cdr_band, CDR_DECIMALS) >= limits.cdr_limit:
        verb = _describe_proximity(cdr, limits.cdr_limit)
        flag, reason = BORDERLINE, _describe_cdr(limits, cdr, verb)
    elif by_asymmetry.flag == BORDERLINE or eye.status == MEASURED:
        flag, reason = by_asymmetry[:2]
    else:
        flag, reason = NOT_ASSESSED, "the CDR awaits review"
    if reason and cdr != eye.cdr:
        reason += f" (a grader accepted it as {eye.cdr:.2f}, under an earlier habit)"
    return FlagResult(flag, reason, by_asymmetry.asymmetry)


def flag_asymmetry(
    limits: FlagLimits, eye: EyeMeasurement, other_eye: EyeMeasurement | None
) -> FlagResult:
    """Flag `eye` by its excess over `other_eye` alone."""
    other_cdr = other_eye.calibrated_cdr if other_eye and other_eye.status == MEASURED else None
    if (cdr := eye.calibrated_cdr) is None or other_cdr is None:
        return FlagResult(BELOW_LIMIT)
    excess = round(cdr - other_cdr, CDR_DECIMALS)
    if excess <= 0 or round(excess + limits.asymmetry_band, CDR_DECIMALS) < limits.asymmetry_limit:
        return FlagResult(BELOW_LIMIT, "", excess)
    if excess >= limits.asymmetry_limit and eye.status == MEASURED:
        return FlagResult(ABOVE_LIMIT, _describe_asymmetry(limits, cdr, excess, "reaches"), excess)
    verb = _describe_proximity(excess, limits.asymmetry_limit)
    return FlagResult(BORDERLINE, _describe_asymmetry(limits, cdr, excess, verb), excess)


def get_min_cdr_near_limit(limits: FlagLimits) -> float:
    """Below this CDR, `cdr_limit` plays no part in an eye's flag, however the CDR is rounded."""
    return limits.cdr_limit - limits.cdr_band - 2 * 10**-CDR_DECIMALS


def _describe_proximity(value: float, limit: float) -> str:
    if value >= limit:
        return "may reach"
    # The sentence gives two decimals, at which the two numbers can look equal.
    return "is just under" if round(value, 2) >= limit else "is near"


def _describe_cdr(limits: FlagLimits, cdr: float, verb: str) -> str:
    return f"the CDR of {cdr:.2f} {verb} the limit of {limits.cdr_limit:.3g}"


def _describe_asymmetry(limits: FlagLimits, cdr: float, excess: float, verb: str) -> str:
    return (
        f"the CDR of {cdr:.2f} is {excess:.2f} above the other eye's, "
        f"which {verb} the limit of {limits.asymmetry_limit:.3g}"
    )
