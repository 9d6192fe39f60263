"""The papers' tables: the disc errors of each method and each fusion."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opticdisc.evaluation.context import Evaluation, RowMask
from opticdisc.evaluation.estimates import estimate_mean
from opticdisc.evaluation.tables import Table, compute_mean, format_mean, format_mean_percent
from opticdisc.shared.decision.policy import BANDS
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain.method_names import METHODS

type _CellFormatter = Callable[[Floats], str]


def _format_counts(errors: Floats) -> str:
    return " / ".join(str(np.sum(errors > limit)) for limit in (0.25, 0.2, 0.15))


def _format_areas(differences: Floats) -> str:
    return f"{format_mean_percent(differences, '+')} / {format_mean_percent(np.abs(differences))}"


def _format_cdr_errors(errors: Floats) -> str:
    percentages = (
        f"{100 * compute_mean(np.abs(errors) <= limit):.0f}" for limit in (0.05, 0.1, 0.15, 0.2)
    )
    return f"{format_mean(np.abs(errors))}; {' / '.join(percentages)}%"


def _format_paired_difference(differences: Floats) -> str:
    """Return the mean in percentage points, with its 95% bootstrap interval."""
    return f"{estimate_mean(100 * differences):+.2f}"


def _build_gain_table(evaluation: Evaluation, fusion: str) -> Table:
    sets = evaluation.group_rows_by_set(evaluation.samples.has_reference_disc)
    others = evaluation.compare_methods("disc_error")
    fused = others.pop(fusion)
    return Table(
        f"Overlap error of {fusion}, less each other's: points, with the paired 95% interval",
        ["", *sets],
        [
            [name, *(_format_paired_difference((fused - errors)[rows]) for rows in sets.values())]
            for name, errors in others.items()
        ],
    )


def _build_band_table(evaluation: Evaluation) -> Table:
    table_rows = []
    for method in METHODS:
        bands = evaluation.get_errors_by_band(method)
        cells = (f"{format_mean_percent(errors)} ({len(errors)})" for errors in bands)
        table_rows.append([method, *cells])
    return Table("Mean overlap error by confidence band (photographs)", ["", *BANDS], table_rows)


def build_contour_tables(evaluation: Evaluation) -> Iterator[Table]:
    def build_table(title: str, metric: str, format_cell: _CellFormatter, mask: RowMask) -> Table:
        sets = evaluation.group_rows_by_set(mask)
        header = ["", *(f"{name} ({rows.sum()})" for name, rows in sets.items())]
        table_rows = [
            [name, *(format_cell(values[rows]) for rows in sets.values())]
            for name, values in evaluation.compare_methods(metric).items()
        ]
        return Table(title, header, table_rows)

    samples = evaluation.samples
    if (has_centre := np.isfinite(samples.get_metric("centre_inside", ""))).any():
        title = "Disc found: its true centre is inside"
        yield build_table(title, "centre_inside", format_mean_percent, has_centre)
    if not samples.has_reference_disc.any():
        return
    disc_tables: list[tuple[str, str, _CellFormatter]] = [
        ("Mean overlap error of the disc", "disc_error", format_mean_percent),
        ("Photographs with an overlap error above 25 / 20 / 15%", "disc_error", _format_counts),
        ("Relative area difference: signed / absolute", "area_difference", _format_areas),
        ("Mean Hausdorff distance in px", "hausdorff_px", partial(format_mean, format_spec=".1f")),
    ]
    for title, metric, format_cell in disc_tables:
        yield build_table(title, metric, format_cell, samples.has_reference_disc)
    if samples.has_reference_cdr.any():
        title = "CDR error with the network's cup: mean; share within 0.05 / 0.10 / 0.15 / 0.20"
        yield build_table(title, "cdr_error", _format_cdr_errors, samples.has_reference_cdr)
    yield from (_build_gain_table(evaluation, fusion) for fusion in evaluation.fusions)
    yield _build_band_table(evaluation)
