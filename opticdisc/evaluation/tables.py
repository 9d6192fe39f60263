"""Markdown tables that are aligned for a terminal, and the statistics in their cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

from opticdisc.shared.decision.uncertainty_model import Floats


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def __str__(self) -> str:
        header, *rows = (
            [str(cell).replace("|", "\\|") for cell in row] for row in (self.header, *self.rows)
        )
        return f"### {self.title}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}\n"


def compute_mean(values: Any) -> float:
    """Return the mean of the values that are not NaN."""
    values = np.asarray(values, float)
    return float(np.nanmean(values)) if np.isfinite(values).any() else np.nan


def compute_fraction_above(values: Floats, limit: float) -> float:
    return compute_mean(values[np.isfinite(values)] > limit)


def format_percent(fraction: float, sign: str = "") -> str:
    return f"{100 * fraction:{sign}.1f}%" if np.isfinite(fraction) else "-"


def format_number(value: float, format_spec: str = ".3f") -> str:
    return f"{value:{format_spec}}" if np.isfinite(value) else "-"


def format_mean(values: Any, format_spec: str = ".3f") -> str:
    return format_number(compute_mean(values), format_spec)


def format_mean_percent(values: Any, sign: str = "") -> str:
    return format_percent(compute_mean(values), sign)


def format_quantile(values: Floats, fraction: float, format_spec: str = ".3f") -> str:
    """Return the quantile of the values that are not NaN."""
    return f"{np.nanquantile(values, fraction):{format_spec}}" if np.isfinite(values).any() else "-"


def format_auc(scores: Floats, is_positive: Any) -> str:
    """Return the area under the ROC curve, if both classes are present."""
    return (
        format_number(roc_auc_score(is_positive, scores))
        if 0 < compute_mean(is_positive) < 1
        else "-"
    )
