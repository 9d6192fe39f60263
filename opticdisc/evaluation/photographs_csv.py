"""photographs.csv: every error of every photograph."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opticdisc.evaluation.attribute_tables import compute_fovea_errors_diameters
from opticdisc.evaluation.context import Evaluation
from opticdisc.evaluation.measure_tables import MeasureValues
from opticdisc.evaluation.segmentation_metrics import compute_dice
from opticdisc.evaluation.systems import EvaluatedSystem
from opticdisc.shared.domain.image_attributes import ImageAttributes
from opticdisc.shared.domain.measures import RATIO_DIGITS
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.spreadsheet import escape_formula

_DIAGNOSES = {True: "glaucoma", False: "normal", None: ""}


def _get_error_columns(system: EvaluatedSystem) -> dict[str, Any]:
    disc_error, cup_error = system.get_metric("disc_error"), system.get_metric("cup_error")
    return {
        "cdr_error": system.get_metric("cdr_error"),
        "disc_dice": compute_dice(disc_error),
        "disc_overlap_error": disc_error,
        "cup_dice": compute_dice(cup_error),
        "cup_overlap_error": cup_error,
        "disc_area_difference": system.get_metric("area_difference"),
        "hausdorff_px": system.get_metric("hausdorff_px"),
        "centre_inside": system.get_metric("centre_inside"),
    }


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{round(value, RATIO_DIGITS):.12g}" if np.isfinite(value) else ""
    return escape_formula(value)


def write_photographs_csv(
    evaluation: Evaluation,
    systems: Sequence[EvaluatedSystem],
    measure_values: MeasureValues,
    in_tuning_set: Sequence[bool],
    path: Path,
) -> None:
    samples, decisions = evaluation.samples, evaluation.decisions
    labels = samples.labels
    own_system, *baselines = systems
    columns: dict[str, Any] = {
        "set": samples.set_names,
        "id": [label.id for label in labels],
        "patient": [label.patient for label in labels],
        "eye": [label.laterality for label in labels],
        "diagnosis": [_DIAGNOSES[label.has_glaucoma] for label in labels],
        "learned_from": list(map(int, in_tuning_set)),
        "status": decisions.status,
        "reason": [
            sample.rejection_reason or reason
            for sample, reason in zip(samples, decisions.reason, strict=True)
        ],
        "method": decisions.method,
        "doubt": decisions.doubt,
        "cdr": decisions.cdr,
        "cdr_low": decisions.cdr_low,
        "cdr_high": decisions.cdr_high,
        "reference_cdr": samples.reference_cdr,
        **_get_error_columns(own_system),
        "interval_covers": evaluation.metrics.covered,
        "quality": [sample.attributes.quality for sample in samples],
        "reference_quality": [label.quality for label in labels],
        "eye_seen": [sample.attributes.eye_seen for sample in samples],
        "reference_eye_seen": [
            ImageAttributes(macula_side=side).eye_seen for side in evaluation.reference_macula_sides
        ],
        "fovea_error_diameters": compute_fovea_errors_diameters(evaluation),
    }
    for method in METHODS:
        columns[f"{method}_disc_overlap_error"] = samples.get_metric("disc_error", method)
    for name, values in measure_values.predicted.items():
        columns |= {name: values, f"reference_{name}": measure_values.reference[name]}
    for baseline in baselines:
        baseline_columns = {"reason": baseline.error_messages, **_get_error_columns(baseline)}
        columns |= {f"{baseline.name}: {name}": values for name, values in baseline_columns.items()}
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = (columns, *zip(*columns.values(), strict=True))
        csv.writer(file).writerows(map(_format_cell, row) for row in rows)
