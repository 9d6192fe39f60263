"""Fitting the referrals to the clinic's capacity, by one ordering over all causes."""

import math
import re
from collections import Counter

from opticdisc.orchestrator.screening.referrals import GRADER_MARGIN
from opticdisc.shared.errors import OpticDiscError

_STEPS_PER_UNIT = 10_000


def count_referred(counts: Counter[float], threshold: float) -> int:
    """`counts` has the patients by `referral_margin`, or by `max_referring_limit`."""
    return sum(count for value, count in counts.items() if value >= threshold)


def find_min_margin(margins: Counter[float], capacity: str) -> float:
    """Return the lowest `min_margin` that refers no more than "20" or "5%" of the patients."""
    if not (match := re.fullmatch(r"([0-9]{1,9})|([0-9]{1,2}(?:\.[0-9]+)?) *%", capacity.strip())):
        raise OpticDiscError("Give the capacity as a number of patients, 20, or as a share, 5%.")
    max_count = int(match[1] or float(match[2]) * margins.total() / 100)
    if count_referred(margins, 0) <= max_count:
        return 0.0
    if margins[GRADER_MARGIN] > max_count:
        raise OpticDiscError(
            f"No capacity takes back what a person has decided, and {margins[GRADER_MARGIN]:,} "
            "patients were referred by a grader or did not attend. Give at least that number."
        )
    first_excluded_margin = sorted(margins.elements(), reverse=True)[max_count]
    return (math.floor(round(first_excluded_margin * _STEPS_PER_UNIT, 6)) + 1) / _STEPS_PER_UNIT
