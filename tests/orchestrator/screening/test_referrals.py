"""A patient's whole history, with what people record: examples, and seeded random histories."""

import random
from datetime import date, timedelta
from itertools import count

import pytest

from opticdisc.orchestrator.screening.assessment import assess_patient
from opticdisc.orchestrator.screening.identity import IDENTITY_CONFLICT, is_other_person
from opticdisc.orchestrator.screening.summaries import (
    summarise_eyes,
    summarise_patient,
    summarise_visits,
)
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.domain.demographics import Demographics
from opticdisc.shared.domain.referrals import OUTCOMES, ReferralEvent
from opticdisc.shared.results import EyeMeasurement

POLICY = load_policy()
START, TODAY = date(2020, 1, 1), date(2026, 1, 1)
YEAR = 365
POOR = {"status": "review", "quality": 0.1, "reason": "too bright"}
FAILED = {"status": "failed", "reason": "truncated"}
RANKS = {"refer": 3, "review": 2, "retake": 1, "routine": 0, "under_care": 0}
ANN, BOB = Demographics("Smith^Ann", "19500101", "F"), Demographics("Jones^Bob", "19720304", "M")
_ids = count(1)


def make_eye(eye, cdr, day=0, *, retina_id=1, **fields):
    defaults = {
        "status": "measured",
        "photograph_id": next(_ids),
        "visit_id": day + 1,
        "acquisition_date": START + timedelta(day),
        "quality": 0.9,
        "cup_source": "net",
    }
    return EyeMeasurement(
        patient_id="P",
        eye=eye,
        cdr=cdr,
        cdr_low=cdr and cdr - 0.15,
        sort_date=START + timedelta(day),
        crop_scale=retina_id,
        **defaults | fields,
    )


def record(status, outcome="", **fields):
    return {"status": status, "outcome": outcome, **fields}


def assess(*steps, policy=POLICY):
    """Each step is a photograph's arrival, or a `record` of the photographs so far."""
    history, events = [], []
    for step in steps:
        if isinstance(step, EyeMeasurement):
            history.append(step)
        else:
            photographs = {x.photograph_id: (x.eye, x.cdr) for x in history}
            events.append(ReferralEvent(recorded_on=TODAY, photographs=photographs, **step))
    return assess_patient(policy, history, lambda a, b: a.crop_scale == b.crop_scale, events)


def summarise(*steps, **options):
    return summarise_patient(assess(*steps, **options))


LARGE, NORMAL = make_eye("R", 0.81), make_eye("L", 0.5)
GROWN = [make_eye("R", 0.44), make_eye("R", 0.54, YEAR)]


@pytest.mark.parametrize(
    ("steps", "action", "retake", "expected_text"),
    [
        ([LARGE, make_eye("R", None, YEAR, **FAILED)], "refer", "R", "0.81"),
        ([LARGE, make_eye("", 0.3, YEAR)], "refer", "", "open since 2020-01-01"),
        ([LARGE, make_eye("R", 0.4, 1)], "refer", "", "Right eye on 2020-01-01: the CDR of 0.81"),
        ([*GROWN, make_eye("R", 0.53, 2 * YEAR)], "refer", "", "grew from 0.44 to 0.54"),
        (
            [make_eye("L", 0.58), make_eye("R", None, **FAILED), make_eye("R", 0.25, 1)],
            *("refer", "", "0.33 above the other eye's"),
        ),
        ([make_eye("L", 0.5), make_eye("R", 0.25, 90)], "routine", "", "could not be paired"),
        ([make_eye("R", None, person="Ada"), NORMAL], "retake", "R", "no cup"),
        ([make_eye(eye, None, person="Ada") for eye in "RL"], "retake", "RL", "no cup"),
        ([make_eye("R", 0.4), make_eye("", None, **FAILED)], "retake", "L", "truncated"),
        ([make_eye("R", 0.69, **POOR), make_eye("L", 0.67, **POOR)], "review", "RL", "0.69"),
        ([make_eye("R", 0.69, **POOR), make_eye("R", 0.5, 1)], "routine", "", "Only the right"),
        ([make_eye("R", 0.69, **POOR), make_eye("", 0.3, 1)], "review", "R", "0.69"),
        ([make_eye("R", 0.5), make_eye("R", 0.4, YEAR)], "review", "", "shrank"),
        ([make_eye("R", 0.3), make_eye("R", 0.8, YEAR, retina_id=2)], "review", "", "misfiled"),
        ([make_eye("R", 0.6), make_eye("R", 0.55, YEAR)], "review", "", "0.60 is near"),
        ([make_eye("R", 0.6, person="Ada"), make_eye("R", 0.61, person="Bo")], "routine", "", ""),
        ([make_eye("R", 0.4, eye_seen="L")], "routine", "", "labelled right eye looks like a left"),
        (
            [LARGE, make_eye("L", None, **FAILED)],
            "refer",
            "L",
            "0.81 reaches the limit of 0.65. Left",
        ),
    ],
)
def test_the_action_follows_from_the_whole_history(steps, action, retake, expected_text):
    summary = summarise(*steps)

    assert (summary.action, summary.retake) == (action, retake)
    assert expected_text in summary.reason
    assert summary.referral == ("open" if action == "refer" else "")


SENT, CLEARED = record("sent"), record("cleared")
GLAUCOMA = record("closed", "glaucoma")


@pytest.mark.parametrize(
    ("steps", "action", "referral"),
    [
        ([LARGE, SENT], "under_care", "sent"),
        ([LARGE, SENT, make_eye("R", 0.83, YEAR)], "under_care", "sent"),
        ([LARGE, SENT, make_eye("R", None, YEAR, **FAILED)], "under_care", "sent"),
        ([LARGE, SENT, GLAUCOMA, make_eye("", 0.8, YEAR)], "refer", "open"),
        ([LARGE, SENT, GLAUCOMA, make_eye("R", 0.9, YEAR)], "refer", "open"),
        ([LARGE, SENT, GLAUCOMA, make_eye("L", 0.66, YEAR)], "refer", "open"),
        ([LARGE, SENT, make_eye("L", 0.66, YEAR), GLAUCOMA], "refer", "open"),
        ([LARGE, SENT, GLAUCOMA, make_eye("R", 0.9, YEAR), CLEARED], "under_care", "closed"),
        ([*GROWN, SENT, make_eye("R", 0.55, 2 * YEAR)], "under_care", "sent"),
        ([*GROWN, SENT, make_eye("R", 0.62, 2 * YEAR)], "refer", "open"),
        ([LARGE, SENT, record("closed", "normal"), make_eye("R", 0.8, YEAR)], "routine", "closed"),
        ([LARGE, SENT, record("closed", "not_attended")], "refer", "closed"),
        ([LARGE, SENT, record("closed", "not_attended"), SENT], "under_care", "sent"),
        ([LARGE, record("closed", "cancelled")], "routine", "closed"),
        ([LARGE, record("closed", "cancelled"), make_eye("R", 0.8, YEAR)], "refer", "open"),
        ([LARGE, CLEARED], "routine", "closed"),
        ([NORMAL, CLEARED, LARGE], "refer", "open"),
        ([make_eye("R", 0.4, YEAR), CLEARED, LARGE], "refer", "open"),
        ([NORMAL, record("open", reason="notch"), make_eye("L", 0.5, YEAR)], "refer", "open"),
        ([NORMAL, record("open", reason="notch"), SENT], "under_care", "sent"),
    ],
)
def test_only_a_person_moves_a_referral_on(steps, action, referral):
    summary = summarise(*steps)

    assert (summary.action, summary.referral) == (action, referral)


def test_a_cup_redrawn_larger_after_a_clearance_counts_again():
    cleared = ReferralEvent(status="cleared", recorded_on=TODAY, photographs={1: ("R", 0.6)})
    redrawn = make_eye("R", 0.7, photograph_id=1, person="Ada", cup_source="person")

    assert assess_patient(POLICY, [redrawn], None, [cleared]).recommendation.action == "refer"


@pytest.mark.parametrize("cdr_limit", [0.2, 0.95])
def test_no_policy_changes_what_was_sent(cdr_limit):
    summary = summarise(LARGE, NORMAL, SENT, policy=POLICY.replace_cdr_limit(cdr_limit))

    assert (summary.action, summary.referral, summary.referral_date) == (
        "under_care",
        "sent",
        TODAY,
    )


def test_each_visit_keeps_the_action_that_it_had():
    later = [make_eye("R", 0.67, YEAR), SENT, make_eye("R", 0.68, 2 * YEAR)]

    rows = summarise_visits(assess(make_eye("R", 0.63), *later))

    assert [(row.action, row.cdr_right) for row in rows] == [
        ("review", 0.63),
        ("refer", 0.67),
        ("under_care", 0.68),
    ]


@pytest.mark.parametrize(
    ("steps", "next_due"),
    [
        ([NORMAL], START + timedelta(365)),
        ([LARGE, make_eye("R", 0.8, YEAR)], START + timedelta(14)),
        ([LARGE, SENT], TODAY + timedelta(90)),
        ([LARGE, GLAUCOMA], None),
    ],
)
def test_the_next_step_is_due_by_the_policys_intervals(steps, next_due):
    assert summarise(*steps).next_due == next_due


@pytest.mark.parametrize(
    ("steps", "action"),
    [
        ([LARGE, SENT, make_eye("", 0.76, YEAR)], "refer"),
        ([LARGE, record("closed", "normal"), make_eye("", 0.76, YEAR)], "refer"),
        ([LARGE, make_eye("L", 0.8), SENT, make_eye("", 0.76, YEAR)], "under_care"),
        ([make_eye("", 0.8), SENT, make_eye("", 0.76, YEAR)], "under_care"),
        ([LARGE, SENT, make_eye("R", 0.76, YEAR, retina_id=2)], "review"),
    ],
)
def test_a_large_cup_that_may_be_of_another_eye_is_not_taken_as_known(steps, action):
    summary = summarise(*steps)

    assert summary.action == action
    assert action == "under_care" or "0.76" in summary.reason


def test_a_referral_that_waits_for_capacity_stays_open_and_due():
    policy = POLICY.model_copy(
        update={"flags": POLICY.flags.model_copy(update={"min_margin": 0.5})}
    )

    waiting, referred = (summarise(LARGE, NORMAL, policy=x) for x in (policy, POLICY))

    assert (waiting.action, waiting.referral) == ("review", "open")
    assert waiting.next_due == referred.next_due


def test_a_sent_referral_still_names_the_graders_sign():
    assert "notch" in summarise(NORMAL, record("open", reason="notch"), SENT).reason


def test_visits_days_apart_have_no_slope():
    *_, row = summarise_eyes(assess(make_eye("R", 0.40), make_eye("R", 0.42, 1)))

    assert (row.baseline_cdr, row.cdr_slope_per_year) == (0.40, None)


def test_progression_is_against_the_baseline():
    visits = [make_eye("R", cdr, n * YEAR) for n, cdr in enumerate((0.65, 0.74, 0.77))]

    *_, row = summarise_eyes(assess(*visits))

    assert (row.change, row.cdr_change) == ("larger", 0.03)
    assert (row.baseline_date, row.baseline_cdr) == (START, 0.65)
    assert row.cdr_slope_per_year == pytest.approx(0.06, abs=0.001)
    assert "from 0.65 to 0.77" in row.change_reason


@pytest.mark.parametrize(
    ("first", "second", "is_expected"),
    [
        (ANN, BOB, True),
        (ANN, ANN._replace(birth_date="19780101"), True),
        (ANN, ANN._replace(name="Smith^Mary"), True),
        (ANN[:1], BOB[:1], True),
        (["Ann Smith"], ["Bob Jones"], True),
        (("", "", "F"), ("", "", "M"), True),
        (ANN, ANN._replace(name="SMITH^ANN^^^"), False),
        (ANN, ANN._replace(name="Ann^Smith"), False),
        (ANN, ANN._replace(name="Smith^A."), False),
        (ANN, ANN._replace(name="Brown^Ann"), False),
        (ANN, ANN._replace(name="山田^花子"), False),
        (ANN, ANN._replace(sex="M"), False),
        (ANN._replace(name="Smith"), ANN._replace(name="Brown"), False),
        (["Müller^Jürgen"], ["MUELLER^JUERGEN"], False),
        (["Núñez^Éva"], ["Eva Nunez"], False),
        (ANN, ["Anonymous"], False),
        (ANN, (), False),
    ],
)
def test_spelling_does_not_make_another_person(first, second, is_expected):
    first, second = Demographics(*first), Demographics(*second)

    assert is_other_person(first, second) == is_other_person(second, first) == is_expected


def make_pair(ann_eye, ann_cdr, bob_eye, bob_cdr, day=0, **ann_fields):
    return [
        make_eye(ann_eye, ann_cdr, demographics=ANN, **ann_fields),
        make_eye(bob_eye, bob_cdr, day, demographics=BOB),
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ("R", 0.2, "L", 0.55),
        ("R", 0.2, "L", 0.55, 1),
        ("R", 0.2, "R", 0.55),
        ("R", 0.2, "R", 0.55, YEAR),
    ],
)
def test_two_people_are_never_compared(arguments):
    photographs = make_pair(*arguments)
    summary = summarise(*photographs)

    assert summary.action == "review"
    assert summary.reason.lower().count(IDENTITY_CONFLICT) == 1
    assert not any(x in summary.reason for x in ("Smith", "Bob", "CDR"))
    for row in summarise_eyes(assess(*photographs)):
        assert row.flag == "below_limit"
        assert row.other_eye_cdr is row.cdr_change is row.baseline_cdr is None
    assert summarise(*photographs, CLEARED).action == "routine"
    assert summarise(*photographs, SENT).action == "review"


def test_one_persons_photographs_and_referral_do_not_hide_the_others():
    ann, bob = make_pair("R", 0.9, "R", 0.7, YEAR)
    grown = make_eye("R", 0.5, 2 * YEAR, demographics=ANN)

    assert summarise(ann, SENT, bob).action == "refer"
    assert summarise(*make_pair("R", None, "R", 0.4, YEAR, **FAILED)).retake == "R"
    assert "grew from 0.30" in summarise(*make_pair("R", 0.3, "R", 0.5, YEAR), grown).reason


def draw_photograph(generator, *, may_be_misfiled=True):
    """It may be poor, doubtful, undated, of no laterality, a repeat, or of another person."""
    day = generator.choice([0, 0, 1, 200, YEAR, YEAR, 2 * YEAR])
    cdr = round(generator.gauss(0.48, 0.1), 2)
    fields = generator.choice(
        [{}] * 5
        + [POOR, {"status": "review", "reason": "in doubt"}, {"person": "Ada"}]
        + [FAILED, {"status": "ungradable"}, {"status": "pending"}]
    )
    if fields.get("status") in ("failed", "ungradable", "pending"):
        cdr = None
    if generator.random() < 0.1:
        fields = fields | {"acquisition_date": None, "visit_id": 1000 + day}
    retina_id = 2 if may_be_misfiled and generator.random() < 0.1 else 1
    people = [ANN] * 8 + [Demographics(), ANN._replace(name="ann brown"), BOB]
    fields = fields | {"demographics": generator.choice(people)}
    eye = generator.choice(["R", "R", "L", "L", ""])
    return make_eye(eye, cdr, day, retina_id=retina_id, doubt=generator.random(), **fields)


def draw_steps(generator, **options):
    steps = [draw_photograph(generator, **options)]
    for _ in range(generator.randrange(8)):
        if generator.random() < 0.8:
            steps.append(draw_photograph(generator, **options))
        else:
            status = generator.choice(["open", "sent", "closed", "cleared"])
            steps.append(record(status, generator.choice(OUTCOMES) * (status == "closed")))
    return steps


def iter_random_histories(**options):
    for seed in range(1000):
        generator = random.Random(seed)
        yield generator, draw_steps(generator, **options)


def list_photographs(steps):
    return [step for step in steps if isinstance(step, EyeMeasurement)]


def test_no_new_file_ends_a_referral():
    referred_count = 0
    for generator, steps in iter_random_histories():
        new = draw_photograph(generator)
        if summarise(*steps).action == "refer":
            referred_count += 1
            after = summarise(*steps, new)
            # The exception: an earlier photograph shows that the referred one is of another eye.
            assert after.action == "refer" or (
                after.action == "review"
                and "may be misfiled" in after.reason
                and new.sort_date < max(x.sort_date for x in list_photographs(steps))
            ), steps
    assert referred_count > 200


def test_a_new_file_lowers_an_action_only_by_replacing_a_doubtful_photograph():
    lowered_count = 0
    for generator, steps in iter_random_histories(may_be_misfiled=False):
        new = draw_photograph(generator, may_be_misfiled=False)
        if new.person or RANKS[summarise(*steps, new).action] >= RANKS[summarise(*steps).action]:
            continue
        lowered_count += 1
        assert new.cdr is not None
        assert new.quality > POLICY.review.min_quality
        assert any(
            x.status != "measured" and x.sort_date <= new.sort_date and x.eye in (new.eye, "")
            for x in list_photographs(steps)
        ), steps
    assert lowered_count > 5


def test_the_order_of_arrival_makes_no_difference():
    for generator, steps in iter_random_histories():
        photographs = list_photographs(steps)
        shuffled = generator.sample(photographs, len(photographs))
        renumbered = [x._replace(photograph_id=next(_ids)) for x in shuffled]

        expected, actual = (
            [(row.action, row.retake) for row in summarise_visits(assess(*history))]
            for history in (photographs, renumbered)
        )

        assert actual == expected, photographs


def test_later_visits_and_records_leave_an_earlier_visits_row_as_it_was():
    for generator, steps in iter_random_histories():
        later = draw_photograph(generator)._replace(sort_date=TODAY, visit_id=9999)
        expected = list(summarise_visits(assess(*steps)))

        *actual, _ = summarise_visits(assess(*steps, CLEARED, later, SENT))

        assert actual == expected


def test_a_grader_can_end_every_review_and_refer_every_patient():
    for _, steps in iter_random_histories():
        cleared = summarise(*steps, CLEARED)
        referred = summarise(*steps, record("open", reason="haemorrhage"))

        assert cleared.action in ("retake", "routine", "under_care"), steps
        assert cleared.retake == summarise(*steps).retake
        assert (referred.action, referred.referral) == ("refer", "open")
        assert (
            referred.reason.startswith("A grader referred the patient")
            or "attended" in referred.reason
        )
