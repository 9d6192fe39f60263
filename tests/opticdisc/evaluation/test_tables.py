"""The evaluation's tables, on samples with known expected values."""

import pytest

from opticdisc.evaluation.attribute_tables import build_attribute_tables
from opticdisc.evaluation.context import Evaluation
from opticdisc.evaluation.datasets import Label
from opticdisc.evaluation.repeatability import build_repeatability_tables
from opticdisc.evaluation.samples import EvaluationSample, EvaluationSamples
from opticdisc.evaluation.segmentation_metrics import Reference
from opticdisc.shared.decision.feature_matrix import build_features
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.image_attributes import ImageAttributes
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.domain.records import Segmentation

DISC = geometry.make_ellipse((100, 100), 50)


def create_sample(cdr=0.5, attributes=None, visible_side=0, reference=None, **label):
    """A `cdr` of None gives an ungradable photograph."""
    cup = cdr and geometry.make_ellipse((100, 100), 50 * cdr)
    result = cdr and Segmentation(disc=DISC, cup=cup, confidence=0.95, signals={"cup_doubt": 0.02})
    return EvaluationSample(
        label=Label(**{"set_name": "a", "id": "", "image": None, **label}),
        reference=reference or Reference(),
        rejection_reason="" if cdr else "no disc",
        features=build_features(dict.fromkeys(METHODS, result), {"locator_doubt": 0.02}),
        attributes=ImageAttributes(**attributes or {}),
        visible_macula_side=visible_side,
        discs=dict.fromkeys(METHODS, DISC) if cdr else {},
        cup=cup,
    )


def create_evaluation(*samples):
    return Evaluation(EvaluationSamples(samples), (load_policy(),))


def get_cells(tables):
    (table,) = tables
    return {row[0]: dict(zip(table.header[1:], row[1:], strict=True)) for row in table.rows}


def test_visits_are_paired_within_an_eye_in_the_natural_order_of_their_ids():
    left_eye = {"patient": "p", "laterality": "L"}
    evaluation = create_evaluation(
        create_sample(0.40, id="v1", camera="old", **left_eye),
        create_sample(0.52, id="v10", camera="new", **left_eye),
        create_sample(0.42, id="v2", camera="old", **left_eye),
        create_sample(0.70, id="v3", camera="old", patient="p", laterality="R"),
        create_sample(0.70, id="v4", camera="old", set_name="b", **left_eye),
    )

    cells = get_cells(build_repeatability_tables(evaluation))

    assert [cells[name]["pairs"] for name in ("one camera", "two cameras")] == [1, 1]
    assert cells["one camera"]["95% within"] == "0.020"
    assert cells["two cameras"]["mean change"] == "+0.100"


def test_quality_auc_scores_no_result_as_0_and_excludes_the_usable_grade():
    evaluation = create_evaluation(
        create_sample(attributes={"quality": 0.9}, quality="good"),
        create_sample(None, attributes={"quality": 0.9}, quality="good"),
        create_sample(attributes={"quality": 0.2}, quality="reject"),
        create_sample(attributes={"quality": 1.0}, quality="usable"),
    )

    assert get_cells(build_attribute_tables(evaluation))["a"]["AUC, reject against good"] == "0.500"


def test_visible_macula_side_takes_precedence_over_the_labelled_laterality():
    evaluation = create_evaluation(
        create_sample(attributes={"macula_side": 1}, visible_side=1, laterality="R"),
        create_sample(attributes={"macula_side": 1}, laterality="R"),
        create_sample(laterality="L"),
        create_sample(None, laterality="L"),
        create_sample(attributes={"macula_side": 1}),
    )

    cells = get_cells(build_attribute_tables(evaluation))["a"]

    assert list(cells.values()) == ["4 (3)", "25.0%", "1 (1)", 1, 1]


@pytest.mark.parametrize(("x_px", "expected"), [(349, "50.0%"), (351, "0.0%")])
def test_fovea_is_correct_within_half_a_diameter_and_incorrect_if_missing(x_px, expected):
    label_fields = {"fovea_xy_px": (300, 100)}
    evaluation = create_evaluation(
        create_sample(attributes={"fovea_xy_px": (x_px, 100)}, **label_fields),
        create_sample(**label_fields),
    )

    assert get_cells(build_attribute_tables(evaluation))["a"]["within half a diameter"] == expected
