"""Changes and actions, computed from measurements without a store."""

from collections import Counter
from datetime import date
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opticdisc.orchestrator.screening.assessment import assess_patient
from opticdisc.orchestrator.screening.capacity import count_referred, find_min_margin
from opticdisc.orchestrator.screening.summaries import summarise_eyes
from opticdisc.shared.decision.calibration import GraderCalibration
from opticdisc.shared.decision.policy import FlagLimits, parse_policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.results import EyeMeasurement

POLICY = parse_policy("""
flags = {cdr_limit=0.6, asymmetry_limit=0.2, cdr_band=0.05, asymmetry_band=0.03, change_limit=0.1}
review = {min_quality=0.3}
""")
MANUAL_CUP = {"person": "Ada", "cup_source": "person", "cup_model_version": ""}
_ids = count(1)


def make_eye(eye, cdr=None, status="measured", *, year=2025, quality=0.9, retina_id=1, **fields):
    cdr_fields = {"cdr": cdr, "cdr_low": cdr - 0.15, "cdr_high": cdr + 0.15} if cdr else {}
    return EyeMeasurement(
        photograph_id=next(_ids),
        patient_id="P",
        eye=eye,
        status=status,
        reason="" if status == "measured" else "its cause",
        visit_id=year,
        sort_date=date(year, 1, 1),
        acquisition_date=date(year, 1, 1),
        quality=quality,
        crop_scale=retina_id,
        **cdr_fields,
        **{"cup_source": "net", "cup_model_version": "net-1", "model_version": "net-1"} | fields,
    )


def assess_history(*measurements, policy=POLICY):
    return assess_patient(
        policy, measurements, lambda first, second: first.crop_scale == second.crop_scale
    )


@pytest.mark.parametrize(
    ("measurements", "action", "expected_text"),
    [
        ([make_eye("R", 0.4), make_eye("L", 0.4)], "routine", "Both eyes are below"),
        ([make_eye("R", 0.4)], "routine", "Only the right eye"),
        ([make_eye("R", 0.6), make_eye("L", 0.5)], "refer", "Right eye: the CDR of 0.60 reaches"),
        ([make_eye("R", 0.3), make_eye("L", 0.5)], "refer", "0.20 above the other eye's"),
        ([make_eye("R", 0.57), make_eye("L", 0.5)], "review", "is near the limit"),
        (
            [make_eye("R", 0.598), make_eye("L", 0.5)],
            "review",
            "0.60 is just under the limit of 0.6.",
        ),
        ([make_eye("R", 0.57, person="Ada"), make_eye("L", 0.5)], "routine", "a grader has looked"),
        ([make_eye("R", 0.4, "review"), make_eye("L", 0.4)], "review", "its cause"),
        ([make_eye("R", 0.92, "review")], "refer", "awaits review"),
        (
            [make_eye("R", 0.62, "review", quality=0.1), make_eye("L", 0.4)],
            "review",
            "0.62 may reach",
        ),
        (
            [make_eye("R", 0.57, "review", quality=0.1)],
            "retake",
            "near the limit of 0.6; its cause",
        ),
        ([make_eye("R", 0.4, quality=0.1, person="Ada")], "routine", "below"),
        ([make_eye("R", None, "ungradable"), make_eye("R", 0.4)], "routine", "below"),
        ([make_eye("R", None, "failed"), make_eye("L", 0.4)], "retake", "Right eye: its cause"),
        ([make_eye("R", None, "ungradable"), make_eye("L", 0.7)], "refer", "Right eye: its cause"),
        ([make_eye("R", None, "pending")], "review", "its cause"),
        ([make_eye("", 0.7), make_eye("R", 0.4), make_eye("L", 0.4)], "refer", "Eye not stated"),
        ([make_eye("", None, "failed"), make_eye("R", 0.4), make_eye("L", 0.4)], "routine", "Both"),
        ([make_eye("R", 0.7, year=2024), make_eye("L", 0.4)], "refer", "last photographed on 2024"),
        (
            [make_eye("R", None, "ungradable", year=2024), make_eye("R", 0.4)],
            "routine",
            "no earlier",
        ),
        ([make_eye("R", 0.3, year=2024), make_eye("R", 0.45)], "refer", "grew from 0.30 to 0.45"),
        ([make_eye("R", 0.3, year=2024), make_eye("R", 0.45, "review")], "review", "grew"),
        ([make_eye("R", 0.3, year=2024), make_eye("R", 0.45, retina_id=2)], "review", "misfiled"),
        ([make_eye("R", 0.4), make_eye("R", 0.4, retina_id=2)], "review", "misfiled"),
        (
            [make_eye("R", 0.3 + 0.07 * n, year=2020 + n) for n in range(3)],
            "refer",
            "from 0.30 to 0.44",
        ),
        ([make_eye("R", 0.3, year=2024), make_eye("R", 0.42, **MANUAL_CUP)], "review", "a grader"),
        ([make_eye("R", 0.3, year=2024), make_eye("R", 0.48, **MANUAL_CUP)], "refer", "grew"),
    ],
)
def test_a_patient_gets_an_action_and_its_reason(measurements, action, expected_text):
    actual = assess_history(*measurements).recommendation
    assert (actual.action, expected_text in actual.reason) == (action, True), actual.reason


@pytest.mark.parametrize(
    ("later", "change", "difference", "expected_text"),
    [
        (make_eye("R", 0.5), "stable", 0.1, ""),
        (make_eye("R", 0.55), "larger", 0.15, "since 2024-01-01"),
        (make_eye("R", 0.25), "smaller", -0.15, "shrank"),
        (make_eye("R", 0.55, cup_source="supplied", cup_model_version=""), "larger", 0.15, "mask"),
        (make_eye("R", 0.55, cup_source="person", cup_model_version=""), "larger", 0.15, "grader"),
        (make_eye("R", 0.55, cup_model_version="net-2"), "not_comparable", None, "model version"),
        (
            make_eye("R", 0.4, calibration=GraderCalibration(cup_slope=1.2)),
            "not_comparable",
            None,
            "habit",
        ),
        (make_eye("R", 0.4, locator_version="new"), "stable", 0, "different models"),
        (make_eye("R", 0.55, "review", quality=0.1), "not_comparable", None, "no usable CDR"),
        (make_eye("R", 0.55, retina_id=2), "other_eye", None, "does not match"),
    ],
)
def test_an_eye_is_compared_with_its_earlier_visit(later, change, difference, expected_text):
    first, second = list(summarise_eyes(assess_history(later, make_eye("R", 0.4, year=2024))))
    assert (first.change, first.previous_date) == ("", None)
    assert (second.change, second.cdr_change) == (change, difference)
    assert expected_text in second.change_reason


def test_misfiled_photograph_does_not_affect_the_next_visit():
    measurements = (
        make_eye("R", 0.4, year=2023),
        make_eye("R", 0.2, year=2024, retina_id=2),
        make_eye("R", 0.42),
    )
    rows = list(summarise_eyes(assess_history(*measurements)))
    assert [row.change for row in rows] == ["", "other_eye", "stable"]
    assert rows[-1].previous_date == date(2023, 1, 1)


def test_eyes_photographed_once_are_not_registered():
    (day,) = assess_patient(
        POLICY, [make_eye("R", 0.4), make_eye("L", 0.4), make_eye("", 0.4), make_eye("", 0.4)], None
    ).days
    assert len(day.eyes) == 4


_CDRS = st.floats(0.2, 0.85)


@given(st.lists(st.tuples(_CDRS, _CDRS, st.sampled_from(["measured", "review"]))), _CDRS)
def test_predicted_referral_count_equals_the_count_under_the_applied_limit(patients, limit):
    histories = [
        [make_eye("R", right, status), make_eye("L", left)] for right, left, status in patients
    ]
    max_limits = [
        assess_history(*history).recommendation.max_referring_limit for history in histories
    ]
    policy = POLICY.replace_cdr_limit(limit)
    actions = [
        assess_history(*history, policy=policy).recommendation.action for history in histories
    ]
    assert count_referred(Counter(max_limits), limit) == actions.count("refer")


@pytest.mark.parametrize(("capacity", "margin"), [("4", 0), ("2", 0.1001), (" 25 %", 0.2001)])
def test_capacity_gives_the_lowest_margin_that_satisfies_it(capacity, margin):
    assert find_min_margin(Counter([2.0, 0.2, 0.1, -1]), capacity) == margin


def test_patients_with_equal_margins_are_excluded_together():
    assert find_min_margin(Counter([0.2, 0.1, 0.1, 0.05]), "2") == 0.1001


@pytest.mark.parametrize(("capacity", "expected_text"), [("0", "by a grader"), ("-1", "share")])
def test_unsatisfiable_capacity_is_rejected(capacity, expected_text):
    with pytest.raises(OpticDiscError, match=expected_text):
        find_min_margin(Counter([2.0, 0.2]), capacity)


def test_capacity_keeps_the_most_urgent_of_all_causes_and_sends_the_rest_to_review():
    histories = [
        [make_eye("R", 0.58), make_eye("L", 0.37)],
        [make_eye("R", 0.80), make_eye("L", 0.78)],
        [make_eye("R", 0.82), make_eye("L", 0.80)],
        [make_eye("R", 0.30, year=2024), make_eye("R", 0.45)],
    ]
    margins = Counter(assess_history(*x).recommendation.referral_margin for x in histories)
    policy = POLICY.replace_min_margin(find_min_margin(margins, "1"))

    actions = [assess_history(*x, policy=policy).recommendation.action for x in histories]

    assert actions == ["review", "review", "refer", "review"]


def test_calibration_scales_every_limit_and_a_0_1_0_policy_retains_its_limits():
    limits = parse_policy("[flags]\ncdr_limit = 0.7\nasymmetry_limit = 0.25").flags
    assert (limits.cdr_limit, limits.asymmetry_limit) == (0.7, 0.25)
    halved = limits.convert_limits(lambda cdr: cdr / 2, 0.5)
    assert halved == FlagLimits(
        **{name: round(x / 2, 5) for name, x in limits.model_dump().items()}
    )
