"""Detects a camera or photographer whose quality or CDRs differ from their own past."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import product
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.store.statistics import PhotographRow

SOURCES, MEASURES = ("camera", "photographer"), ("quality", "cdr")

# These count visits, since one patient's photographs of one day are not independent.
_WINDOW_SIZES = (12, 18, 25, 35, 50, 75, 110, 160, 240, 360)
_MIN_BASELINE_SIZE, _MAX_BASELINE_SIZE = 25, 1000
# High, because the test is repeated after every photograph and for every window.
_MIN_Z_SCORE = 4.5
# See `_compute_shift`. In a long window, a shift too small to matter would be significant.
_MIN_SHIFT = 0.2
# Where the values hardly vary, even a negligible difference separates the ranks.
_MIN_MEDIAN_DIFFERENCE = 0.04
_INACTIVITY_LIMIT = timedelta(days=90)


@dataclass(frozen=True, kw_only=True)
class Drift:
    # One of `SOURCES`, its name, and one of `MEASURES`.
    source: str
    name: str
    measure: str
    since: date
    baseline_median: float
    recent_median: float

    @property
    def description(self) -> str:
        return (
            f"{self.source.capitalize()} {self.name}: the median "
            f"{'CDR' if self.measure == 'cdr' else self.measure} has been "
            f"{self.recent_median:.2f} since about {self.since}, against "
            f"{self.baseline_median:.2f} before."
        )


def get_day(row: PhotographRow) -> date:
    return row.day or datetime.fromtimestamp(row.arrived_at, UTC).astimezone().date()


def find_drifts(rows: Iterable[PhotographRow]) -> list[Drift]:
    """Test each source that was in use within `_INACTIVITY_LIMIT` of the latest photograph."""
    labelled = sorted((x for x in rows if x.camera or x.photographer), key=get_day)
    if not labelled:
        return []
    # A mistyped year must not make every other source inactive.
    active_since = min(get_day(labelled[-1]), datetime.now(UTC).date()) - _INACTIVITY_LIMIT
    groups: dict[tuple[str, str], list[PhotographRow]] = defaultdict(list)
    for row, source in product(labelled, SOURCES):
        if name := getattr(row, source):
            groups[source, name].append(row)
    return [
        drift
        for (source, name), group in sorted(groups.items())
        if get_day(group[-1]) >= active_since
        for measure in MEASURES
        if (drift := _find_drift(group, source, name, measure))
    ]


def _find_drift(
    rows: Sequence[PhotographRow], source: str, name: str, measure: str
) -> Drift | None:
    values_by_visit: dict[tuple[date, str | int], list[float]] = defaultdict(list)
    for row in reversed(rows):
        if (value := getattr(row, measure)) is not None:
            values_by_visit[get_day(row), row.patient_id or row.id].append(value)
        if len(values_by_visit) > _WINDOW_SIZES[-1] + _MAX_BASELINE_SIZE:
            break
    values = np.array([fmean(x) for x in values_by_visit.values()])
    # A better quality needs no attention.
    size = find_shifted_window(values, directions=(-1,) if measure == "quality" else (-1, 1))
    if size is None:
        return None
    return Drift(
        source=source,
        name=name,
        measure=measure,
        since=list(values_by_visit)[size - 1][0],
        baseline_median=float(np.median(values[size : size + _MAX_BASELINE_SIZE])),
        recent_median=float(np.median(values[:size])),
    )


def find_shifted_window(values: NDArray[np.float64], directions: Sequence[int]) -> int | None:
    """Return how many of `values`, newest first, differ from the rest by a Mann-Whitney test."""
    z_scores = {}
    for size, direction in product(_WINDOW_SIZES, directions):
        baseline = np.sort(values[size : size + _MAX_BASELINE_SIZE])
        if len(baseline) < _MIN_BASELINE_SIZE:
            break
        shift = direction * _compute_shift(values[:size], baseline)
        z_score = shift / math.sqrt((size + len(baseline) + 1) / (12 * size * len(baseline)))
        # After a repair, the longer windows still contain the fault.
        latest_shift = direction * _compute_shift(values[: _WINDOW_SIZES[1]], baseline)
        if (
            z_score >= _MIN_Z_SCORE
            and min(shift, latest_shift) >= _MIN_SHIFT
            and abs(np.median(values[:size]) - np.median(baseline)) >= _MIN_MEDIAN_DIFFERENCE
        ):
            z_scores[size] = z_score
    return max(z_scores, key=z_scores.__getitem__, default=None)


def _compute_shift(recent: NDArray[np.float64], sorted_baseline: NDArray[np.float64]) -> float:
    """Return the probability that a recent value exceeds one of the baseline, less one half."""
    ranks = sorted_baseline.searchsorted(recent) + sorted_baseline.searchsorted(recent, "right")
    return float(ranks.mean() / (2 * len(sorted_baseline)) - 0.5)
