"""Shrinkage of a fitted number towards its default."""

import numpy as np

from opticdisc.shared.decision.uncertainty_model import Floats


def shrink_deviation(deviation: float, standard_error: float) -> float:
    """Shrink an estimated `deviation` from a default; to 0 if it is within `standard_error`.

    This is the positive-part James-Stein rule, which leaves a large deviation almost unchanged.
    """
    if abs(deviation) <= standard_error:
        return 0.0
    return float(deviation - standard_error**2 / deviation)


def compute_standard_error(values: Floats) -> float:
    """Return the standard error of the mean of `values`."""
    return float(values.std(ddof=1) / np.sqrt(len(values)))
