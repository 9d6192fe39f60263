"""Each measure of the nerve head: its error against the reference, and its repeatability."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opticdisc.evaluation.context import Evaluation, RowMask
from opticdisc.evaluation.estimates import compute_icc
from opticdisc.evaluation.repeatability import Pairs, pair_consecutive_visits
from opticdisc.evaluation.samples import EvaluationSample
from opticdisc.evaluation.tables import (
    Table,
    format_mean,
    format_mean_percent,
    format_number,
    format_quantile,
)
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain.image_attributes import ImageAttributes
from opticdisc.shared.domain.measures import (
    MEASURES,
    Measure,
    MeasureContext,
    Values,
    complete_measures,
    measure_contours,
)
from opticdisc.shared.domain.nerve_head import NerveHead
from opticdisc.shared.results import PhotographResult

# Measures in millimetres duplicate those in pixels, and a labelled set has no pixel spacing.
_COMPARED_MEASURES = tuple(measure for measure in MEASURES if "_mm" not in measure.name)
_POSITIONS = ("disc_x_px", "disc_y_px", "fovea_x_px", "fovea_y_px", "rim_left_px", "rim_right_px")
_TABULATED_MEASURES = tuple(
    measure for measure in _COMPARED_MEASURES if measure.name not in (*_POSITIONS, "isnt")
)
_UNITS = "sizes as shares of the disc's diameter or area"


@dataclass(frozen=True)
class MeasureValues:
    """Every measure of every photograph, by name. NaN where it does not exist."""

    predicted: dict[str, Floats]
    reference: dict[str, Floats]

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> MeasureValues:
        samples, macula_sides = evaluation.samples, evaluation.reference_macula_sides.tolist()
        predicted = map(_measure_prediction, samples, evaluation.decisions.method, strict=True)
        reference = map(_measure_reference, samples, macula_sides, strict=True)
        return cls(_to_columns(list(predicted)), _to_columns(list(reference)))

    def get_pair(self, name: str) -> tuple[Floats, Floats]:
        return self.predicted[name], self.reference[name]


def _to_columns(rows: list[Values]) -> dict[str, Floats]:
    return {
        measure.name: np.array([row.get(measure.name) for row in rows], float)
        for measure in _COMPARED_MEASURES
    }


def _measure_prediction(sample: EvaluationSample, method: str) -> Values:
    disc, cup = sample.get_contours(method)
    return PhotographResult(
        status="measured",
        drawn_disc=disc,
        drawn_cup=cup,
        eye=sample.label.laterality,
        attributes=sample.attributes,
    ).get_measures()


def _measure_reference(sample: EvaluationSample, macula_side: int) -> Values:
    """Without a reference macula side or fovea, the predicted one orients the sectors."""
    reference, fovea_xy_px = sample.reference, sample.label.fovea_xy_px
    attributes = ImageAttributes(
        macula_side=macula_side or sample.attributes.macula_side,
        fovea_xy_px=fovea_xy_px or sample.attributes.fovea_xy_px,
    )
    if reference.disc is None:
        centre = zip(("disc_x_px", "disc_y_px"), reference.centre_xy_px or (), strict=False)
        contour_values = {measure.name: None for measure in MEASURES} | dict(centre)
    else:
        contour_values = measure_contours(NerveHead(reference.disc, reference.cup))
    values = complete_measures(
        contour_values, MeasureContext(eye=sample.label.laterality, attributes=attributes)
    )
    return {
        name: value for name, value in values.items() if fovea_xy_px or not name.startswith("fovea")
    }


def _normalise_by_disc(values: Floats, measure: Measure, disc_area_px2: Floats) -> Floats:
    """Pixel sizes differ between cameras, so return a size as a fraction of the disc's."""
    if measure.name.endswith("_px2"):
        return values / disc_area_px2
    return values / np.sqrt(4 * disc_area_px2 / np.pi) if measure.name.endswith("_px") else values


def _compute_difference(first: Floats, second: Floats, measure: Measure) -> Floats:
    if (period := measure.period_deg) is None:
        return first - second
    return (first - second + period / 2) % period - period / 2


def _get_format_spec(measure: Measure) -> str:
    return ".1f" if measure.name.endswith("_deg") else ".3f"


def _format_icc(first: Floats, second: Floats, measure: Measure) -> str:
    """The ICC is undefined for an angle."""
    return "-" if measure.period_deg else format_number(compute_icc(first, second), ".2f")


def _format_error_cell(values: MeasureValues, measure: Measure, rows: RowMask) -> str:
    predicted_px2, reference_px2 = values.get_pair("disc_area_px2")
    area_px2 = np.where(np.isnan(reference_px2), predicted_px2, reference_px2)[rows]
    predicted, reference = (column[rows] for column in values.get_pair(measure.name))
    differences = _compute_difference(predicted, reference, measure)
    errors = _normalise_by_disc(differences, measure, area_px2)
    if not (count := np.isfinite(errors).sum()):
        return ""
    spec = _get_format_spec(measure)
    mean_error, bias = format_mean(np.abs(errors), spec), format_mean(errors, f"+{spec}")
    return f"{mean_error} / {bias} / {_format_icc(predicted, reference, measure)} ({count})"


def _format_repeat_cell(values: MeasureValues, measure: Measure, pairs: Pairs) -> str:
    area_px2 = values.predicted["disc_area_px2"]
    earlier, later = _normalise_by_disc(values.predicted[measure.name], measure, area_px2)[pairs].T
    changes = np.abs(_compute_difference(later, earlier, measure))
    if measure.name == "disc_area_px2" or not (count := np.isfinite(changes).sum()):
        return ""
    spec = _get_format_spec(measure)
    quantiles = " / ".join(format_quantile(changes, fraction, spec) for fraction in (0.5, 0.95))
    return f"{quantiles} / {_format_icc(earlier, later, measure)} ({count})"


def _build_isnt_table(evaluation: Evaluation, values: MeasureValues) -> Table:
    predicted, reference = values.get_pair("isnt")
    diagnoses = np.array([label.has_glaucoma for label in evaluation.samples.labels])
    table_rows = []
    for name, in_set in evaluation.group_rows_by_set(np.isfinite(predicted)).items():
        for title, diagnosis in ((", normal", False), (", glaucoma", True), ("", None)):
            if (rows := in_set & (diagnoses == diagnosis)).any():
                columns = predicted[rows], reference[rows], 1 - np.abs(predicted - reference)[rows]
                table_rows.append([name + title, rows.sum(), *map(format_mean_percent, columns)])
    header = ["", "photographs", "by our outlines", "by the graders'", "the two agree"]
    return Table("Eyes in which the ISNT rule holds", header, table_rows)


def build_measure_tables(evaluation: Evaluation, values: MeasureValues) -> Iterator[Table]:
    sets = evaluation.group_rows_by_set(np.isfinite(values.reference["disc_x_px"]))
    # An ICC of pixels over several cameras would only show that the cameras differ.
    sets = {name: rows for name, rows in sets.items() if name in evaluation.samples.set_names}
    errors = [
        [measure.name, *(_format_error_cell(values, measure, rows) for rows in sets.values())]
        for measure in _TABULATED_MEASURES
    ]
    visits = pair_consecutive_visits(evaluation.samples.labels)
    repeats = [
        [measure.name, *(_format_repeat_cell(values, measure, pairs) for pairs in visits.values())]
        for measure in _TABULATED_MEASURES
    ]
    changes = (np.abs(np.diff(values.predicted["isnt"][pairs])) for pairs in visits.values())
    repeats.append(["isnt", *(f"changes in {format_mean_percent(change)}" for change in changes)])
    error_title = f"Measures against the graders': mean error / bias / ICC (photographs); {_UNITS}"
    repeat_title = f"Measures between visits: median / 95% within / ICC (pairs); {_UNITS}"
    for table in (
        Table(error_title, ["", *sets], errors),
        Table(repeat_title, ["", *visits], repeats),
        _build_isnt_table(evaluation, values),
    ):
        if table_rows := [row for row in table.rows if any(row[1:])]:
            yield replace(table, rows=table_rows)
