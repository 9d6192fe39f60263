"""Tables of the image attributes: quality, laterality and fovea position."""

from collections.abc import Iterator

import numpy as np

from opticdisc.evaluation.context import Evaluation
from opticdisc.evaluation.samples import EvaluationSample
from opticdisc.evaluation.tables import Table, format_auc, format_mean_percent, format_quantile
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.statuses import MEASURED

_GRADES = ("good", "usable", "reject")
_NEAR_FOVEA_DIAMETERS = 0.5


def _build_quality_table(evaluation: Evaluation) -> Table:
    samples, decisions = evaluation.samples, evaluation.decisions
    grades = np.array([label.quality for label in samples.labels])
    quality = np.array([sample.attributes.quality or 0 for sample in samples])
    quality = np.where(decisions.method == "", 0, quality)
    is_measured = decisions.status == MEASURED
    table_rows = []
    for name, rows in evaluation.group_rows_by_set(np.isin(grades, _GRADES)).items():
        groups = [rows & (grades == grade) for grade in _GRADES]
        good_or_reject = rows & (grades != "usable")
        table_rows.append(
            [
                name,
                " / ".join(str(group.sum()) for group in groups),
                format_auc(quality[good_or_reject], grades[good_or_reject] == "good"),
                " / ".join(format_quantile(quality[group], 0.5, ".2f") for group in groups),
                " / ".join(format_mean_percent(is_measured[group]) for group in groups),
            ]
        )
    header = ["", " / ".join(_GRADES), "AUC, reject against good", "median quality", "measured"]
    return Table("Quality against the graders', with no result counted as 0", header, table_rows)


def _build_laterality_table(evaluation: Evaluation) -> Table:
    samples, reference_sides = evaluation.samples, evaluation.reference_macula_sides
    agreement = reference_sides * [sample.attributes.macula_side for sample in samples]
    is_visible = np.array([sample.visible_macula_side != 0 for sample in samples])
    has_disc = np.array([not sample.rejection_reason for sample in samples])
    table_rows = [
        [
            name,
            f"{rows.sum()} ({(rows & ~is_visible).sum()})",
            format_mean_percent(agreement[rows] > 0),
            f"{(rows & (agreement < 0)).sum()} ({(rows & ~is_visible & (agreement < 0)).sum()})",
            (rows & has_disc & (agreement == 0)).sum(),
            (rows & ~has_disc).sum(),
        ]
        for name, rows in evaluation.group_rows_by_set(reference_sides != 0).items()
    ]
    return Table(
        "eye_seen against the macula's true side (in brackets: known only by the label `eye`)",
        ["", "photographs", "right", "wrong", "unsure", "no disc"],
        table_rows,
    )


def _compute_fovea_error_diameters(sample: EvaluationSample, method: str) -> float:
    """Use the reference disc's diameter, or the predicted one's if there is no reference."""
    if (disc := sample.reference.disc) is None:
        disc, _ = sample.get_contours(method)
    predicted, expected = sample.attributes.fovea_xy_px, sample.label.fovea_xy_px
    if disc is None or predicted is None or expected is None:
        return np.nan
    return float(np.hypot(*np.subtract(predicted, expected))) / geometry.get_diameter_px(disc)


def compute_fovea_errors_diameters(evaluation: Evaluation) -> Floats:
    pairs = zip(evaluation.samples, evaluation.decisions.method, strict=True)
    return np.array([_compute_fovea_error_diameters(sample, method) for sample, method in pairs])


def _build_fovea_table(evaluation: Evaluation) -> Table:
    errors = compute_fovea_errors_diameters(evaluation)
    has_fovea = np.array([label.fovea_xy_px is not None for label in evaluation.samples.labels])
    table_rows = [
        [
            name,
            rows.sum(),
            format_mean_percent(errors[rows] <= _NEAR_FOVEA_DIAMETERS),
            (errors[rows] > _NEAR_FOVEA_DIAMETERS).sum(),
            np.isnan(errors[rows]).sum(),
            format_quantile(errors[rows], 0.5, ".2f"),
        ]
        for name, rows in evaluation.group_rows_by_set(has_fovea).items()
    ]
    header = ["", "photographs", "within half a diameter", "farther", "not found", "median error"]
    return Table("The fovea against its mark, in disc diameters", header, table_rows)


def build_attribute_tables(evaluation: Evaluation) -> Iterator[Table]:
    """Yield the tables for which there are labels."""
    for build_table in (_build_quality_table, _build_laterality_table, _build_fovea_table):
        if (table := build_table(evaluation)).rows:
            yield table
