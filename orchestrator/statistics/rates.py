"""A proportion with its confidence interval."""

import math
from typing import NamedTuple

_Z_95 = 1.959964


class Rate(NamedTuple):
    numerator: int
    denominator: int

    @property
    def value(self) -> float | None:
        return self.numerator / self.denominator if self.denominator else None

    @property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        """The 95% Wilson score interval."""
        k, n = self
        if not n:
            return None, None
        centre = (k + _Z_95**2 / 2) / (n + _Z_95**2)
        half_width = _Z_95 * math.sqrt(k * (n - k) / n + _Z_95**2 / 4) / (n + _Z_95**2)
        return max(centre - half_width, 0.0), min(centre + half_width, 1.0)
