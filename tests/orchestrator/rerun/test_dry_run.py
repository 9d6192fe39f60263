"""A dry run predicts the summaries, whether or not the stored ones are stale."""

from collections import Counter
from datetime import date

import pytest

from opticdisc.orchestrator.rerun import dry_run, fuse
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.store import patients, policies, result_reader, summaries
from opticdisc.shared.store.summaries import EyeSummary, PatientSummary, SummaryFilter, SummaryQuery
from tests.helpers import factories
from tests.helpers.factories import make_policy_toml, run_cli_on_store
from tests.helpers.review import create_grader_client, post_action

FIRST_POLICY = parse_policy(make_policy_toml(), "first")
STRICT_POLICY = FIRST_POLICY.replace_cdr_limit(0.01)
PATIENT_COUNT = 3


@pytest.fixture
def populated_store(store):
    policies.activate_policy(store, FIRST_POLICY)
    for seed in range(2 * PATIENT_COUNT):
        metadata = {
            "patient_id": f"P{seed // 2}",
            "eye": "RL"[seed % 2],
            "acquisition_date": date(2025, 1, 1),
        }
        factories.add_photographs(store, 1, first_seed=seed, **metadata)
    return store


@pytest.fixture
def assessed_ids(monkeypatch):
    """The patient id of each call of `assess_patient` by the dry run."""
    ids, assess = [], dry_run.assess_patient

    def record_call(policy, measurements, *arguments):
        measurements = list(measurements)
        ids.append(measurements[0].patient_id)
        return assess(policy, measurements, *arguments)

    monkeypatch.setattr(dry_run, "assess_patient", record_call)
    return ids


def predict_action_changes(store, policy):
    return dry_run.preview_fusion(store, policy)[1]


def refresh_and_read_summaries(store):
    SummaryRefresher(store).refresh_summaries()
    eyes, patient_rows = (
        SummaryQuery(store, row, SummaryFilter()).iter_rows()
        for row in (EyeSummary, PatientSummary)
    )
    return [eye.flag for eye in eyes], sorted(patient_rows)


@pytest.mark.parametrize(
    "policy",
    [
        STRICT_POLICY,
        parse_policy(make_policy_toml(max_risk=0), "zero-risk"),
        parse_policy(f"{make_policy_toml()}[habit]\ncup_intercept = 0.4", "larger"),
    ],
    ids=["limit", "status", "cdr"],
)
def test_dry_run_predicts_summaries(populated_store, policy):
    without_summaries = predict_action_changes(populated_store, policy)
    old_flags, old_rows = refresh_and_read_summaries(populated_store)
    predicted = predict_action_changes(populated_store, policy)

    fuse.apply_policy(populated_store, policy)

    new_flags, new_rows = refresh_and_read_summaries(populated_store)
    pairs = list(zip(old_rows, new_rows, strict=True))
    assert new_flags != old_flags
    assert predicted == without_summaries
    assert predicted.eyes == Counter(zip(old_flags, new_flags, strict=True))
    assert predicted.patients == Counter((old.action, new.action) for old, new in pairs)
    assert predicted.referral_margins == Counter(row.referral_margin for row in new_rows)
    assert predicted.referrals == [
        (old.action, new) for old, new in pairs if [old.action, new.action].count("refer") == 1
    ]


def test_calibration_change_refreshes_summaries_of_accepted_cups(populated_store):
    client = create_grader_client(populated_store, "ana")
    for photograph_id in range(1, 2 * PATIENT_COUNT + 1):
        post_action(client, photograph_id)
    old_flags, _ = refresh_and_read_summaries(populated_store)
    calibrated_policy = parse_policy(f"{make_policy_toml()}[habit]\ncup_intercept = 0.4", "larger")
    predicted = predict_action_changes(populated_store, calibrated_policy)

    fuse.apply_policy(populated_store, calibrated_policy)

    new_flags, _ = refresh_and_read_summaries(populated_store)
    assert new_flags != old_flags
    assert predicted.eyes == Counter(zip(old_flags, new_flags, strict=True))


def test_only_stale_or_affected_patients_are_assessed(populated_store, assessed_ids):
    refresh_and_read_summaries(populated_store)
    renamed_policy = parse_policy(make_policy_toml(), "renamed")
    assert predict_action_changes(populated_store, renamed_policy).patients.total() == PATIENT_COUNT
    assert assessed_ids == []

    factories.mark_ungradable(populated_store, 1)
    assert (
        predict_action_changes(populated_store, renamed_policy).eyes["not_assessed", "not_assessed"]
        == 1
    )
    assert assessed_ids == ["P0"]


def test_summaries_from_other_limits_are_not_the_baseline(populated_store):
    refresh_and_read_summaries(populated_store)
    policies.activate_policy(populated_store, STRICT_POLICY)

    assert predict_action_changes(populated_store, STRICT_POLICY).patients == {
        ("refer", "refer"): PATIENT_COUNT
    }


def test_real_fuse_assesses_no_patient(populated_store, assessed_ids):
    assert "The limits in [flags] have changed" in run_cli_on_store(
        populated_store, "fuse", "--cdr-limit", 0.01
    )
    assert assessed_ids == []


def test_real_fuse_invalidates_only_patients_with_changed_decisions(populated_store):
    def count_stale_patients():
        with populated_store.read() as connection:
            return summaries.count_stale_patients(connection)

    refresh_and_read_summaries(populated_store)
    fuse.apply_policy(populated_store, parse_policy(make_policy_toml(), "renamed"))
    assert count_stale_patients() == 0

    fuse.apply_policy(populated_store, parse_policy(make_policy_toml(max_risk=0), "zero-risk"))
    assert count_stale_patients() == PATIENT_COUNT


def test_each_photograph_counts_once_across_pages_with_or_without_patient(
    populated_store, monkeypatch
):
    factories.add_photographs(populated_store, 3, first_seed=20)
    monkeypatch.setattr(patients, "_PAGE_PATIENTS", 2)
    monkeypatch.setattr(result_reader, "_PAGE_ROWS", 2)
    calibrated_policy = parse_policy(f"{make_policy_toml()}[habit]\ncup_intercept = 0.4", "larger")

    predicted, action_changes = dry_run.preview_fusion(populated_store, calibrated_policy)
    actual = fuse.apply_policy(populated_store, calibrated_policy)

    assert predicted.photograph_count == action_changes.eyes.total() == 2 * PATIENT_COUNT + 3
    assert (predicted.largest_changes, predicted.cdr_delta_histogram) == (
        actual.largest_changes,
        actual.cdr_delta_histogram,
    )


def test_limit_change_assesses_only_patients_near_either_limit(populated_store, assessed_ids):
    fuse.apply_policy(populated_store, FIRST_POLICY.replace_cdr_limit(0.99))
    old_flags, patient_rows = refresh_and_read_summaries(populated_store)
    max_cdr_row = max(patient_rows, key=lambda row: row.largest_cdr)
    borderline_policy = FIRST_POLICY.replace_cdr_limit(
        round(max_cdr_row.largest_cdr + FIRST_POLICY.flags.cdr_band, 4)
    )

    predicted = predict_action_changes(populated_store, borderline_policy)
    fuse.apply_policy(populated_store, borderline_policy)

    assert assessed_ids == [max_cdr_row.patient_id]
    assert predicted.eyes == Counter(
        zip(old_flags, refresh_and_read_summaries(populated_store)[0], strict=True)
    )
