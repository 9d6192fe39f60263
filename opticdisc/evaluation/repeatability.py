"""Repeatability between consecutive photographs of one eye. It needs no annotations."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from opticdisc.evaluation.context import Evaluation
from opticdisc.evaluation.datasets import Label
from opticdisc.evaluation.tables import Table, format_mean, format_quantile
from opticdisc.shared.domain.statuses import MEASURED

# Row indices as (pairs, 2): the earlier photograph, then the later.
type Pairs = NDArray[np.intp]
ONE_CAMERA, TWO_CAMERAS = "one camera", "two cameras"


def _get_natural_sort_key(text: str) -> list[str | int]:
    """Sort visit_2 before visit_10."""
    parts = re.split("([0-9]+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def pair_consecutive_visits(labels: Sequence[Label]) -> dict[str, Pairs]:
    """Return the same-camera and the cross-camera pairs, omitting an empty group."""
    rows_by_eye = defaultdict(list)
    for row, label in enumerate(labels):
        if label.patient and label.laterality:
            rows_by_eye[label.set_name, label.patient, label.laterality].append(row)
    pairs: dict[str, list[tuple[int, int]]] = {ONE_CAMERA: [], TWO_CAMERAS: []}
    for rows in rows_by_eye.values():
        rows.sort(key=lambda row: _get_natural_sort_key(labels[row].id))
        for earlier, later in pairwise(rows):
            is_same_camera = labels[earlier].camera == labels[later].camera
            pairs[ONE_CAMERA if is_same_camera else TWO_CAMERAS].append((earlier, later))
    return {name: np.array(subset) for name, subset in pairs.items() if subset}


def build_repeatability_tables(evaluation: Evaluation) -> Iterator[Table]:
    table_rows = []
    for name, pairs in pair_consecutive_visits(evaluation.samples.labels).items():
        both_measured = (evaluation.decisions.status[pairs] == MEASURED).all(axis=1)
        for title, subset in ((name, pairs), (f"{name}, both measured", pairs[both_measured])):
            changes = np.diff(evaluation.decisions.cdr[subset]).ravel()
            table_rows.append(
                [
                    title,
                    len(changes),
                    np.isnan(changes).sum(),
                    format_quantile(np.abs(changes), 0.95),
                    format_mean(np.abs(changes)),
                    format_mean(changes, "+.3f"),
                ]
            )
    if table_rows:
        header = ["", "pairs", "lacking a CDR", "95% within", "mean size", "mean change"]
        yield Table("Repeat photographs: the CDR's difference between visits", header, table_rows)
