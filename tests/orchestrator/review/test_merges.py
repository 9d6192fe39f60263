"""Two people under one id, and one person under two ids."""

import json
from datetime import date

import pytest

from opticdisc.orchestrator.pacs.report_data import issue_report_data
from opticdisc.orchestrator.review import corrections, merges, referrals
from opticdisc.orchestrator.review.erasure import plan_patient_erasure
from opticdisc.orchestrator.screening.eyes import flag_photographs
from opticdisc.orchestrator.screening.history import load_patient_history
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.domain.demographics import Demographics
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import erasure, schema
from opticdisc.shared.store.photographs import MetadataCorrection
from tests.helpers import dicom_files, factories, review
from tests.helpers.clinic import Clinic, read_csv_rows, use_cached_measurements

POLICY = load_policy()
ANN = "Smith^Ann", "19500101", "F"
BOB = "Jones^Bob", "19720304", "M"
EVE = "Brown^Eve", "19810506", "F"


def add_eye(store, patient_id, person, eye, cdr):
    name, birth_date, sex = person
    return review.add_case(
        store,
        factories.count_rows(store, schema.photographs),
        "measured",
        cdr=cdr,
        patient_id=patient_id,
        patient_name=name,
        eye=eye,
        acquisition_date=date(2025, 1, 1),
        dicom_json=json.dumps({"PatientBirthDate": birth_date, "PatientSex": sex}),
    )


def get_recommendation(store, patient_id):
    return load_patient_history(store, POLICY, patient_id).recommendation


def get_action(store, patient_id):
    return get_recommendation(store, patient_id).action


def get_flag(store, photograph_id):
    with store.read() as connection:
        return flag_photographs(connection, POLICY, [photograph_id])[photograph_id].flag


def record_status(store, patient_id, status):
    referrals.record_event(store, patient_id, referrals.build_event(status, "Ada"))


def list_owners(store):
    return [row["patient_id"] for row in factories.read_result_rows(store).values()]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"PatientBirthDate": "1950.01.02", "PatientSex": "f"}, ("19500102", "F")),
        ({"PatientBirthDate": "19000101", "PatientSex": "O"}, ("", "")),
        ({"StudyDescription": '"PatientSex": "M"'}, ("", "")),
    ],
)
def test_placeholders_in_a_header_are_unknown(attributes, expected):
    assert Demographics.from_header("", json.dumps(attributes))[1:3] == expected


@pytest.mark.parametrize(
    ("correction", "action"),
    [
        ({"patient_id": "Q"}, "routine"),
        ({"patient_id": "P"}, "refer"),
        ({"patient_name": "Smith^Ann"}, "refer"),
        ({"patient_name": "Jones^Robert"}, "review"),
    ],
)
def test_a_correction_resolves_two_people_under_one_id(sqlite_store, correction, action):
    add_eye(sqlite_store, "P", ANN, "R", 0.2)
    bob_id = add_eye(sqlite_store, "P", BOB, "L", 0.55)
    assert get_action(sqlite_store, "P") == "review"
    assert get_flag(sqlite_store, bob_id) == "below_limit"

    corrections.correct_metadata(sqlite_store, [bob_id], MetadataCorrection(**correction), "Ada")

    assert get_action(sqlite_store, "P") == action
    assert (get_flag(sqlite_store, bob_id) == "above_limit") == (action == "refer")


def test_a_merge_joins_only_the_two_people_that_it_saw(store):
    add_eye(store, "NEW", ANN, "R", 0.2)
    bob_id = add_eye(store, "OLD", BOB, "L", 0.55)
    assert "differ" in merges.describe_merge(store, "OLD", "NEW")

    merges.merge_patients(store, "OLD", "NEW", "Ada")
    add_eye(store, "OLD", BOB, "L", 0.55)

    recommendation = get_recommendation(store, "OLD")
    assert (recommendation.action, get_flag(store, bob_id)) == ("refer", "above_limit")
    assert "two people" not in recommendation.reason
    add_eye(store, "OLD", EVE, "", 0.3)
    assert "two people" in get_recommendation(store, "NEW").reason
    assert list_owners(store) == ["NEW"] * 4
    merges.undo_merge(store, "OLD", None, "Ada")
    assert list_owners(store) == ["NEW", "OLD", "OLD", "OLD"]
    with pytest.raises(OpticDiscError, match="two people"):
        merges.merge_patients(store, "OLD", "NEW", "Ada")


@pytest.mark.parametrize(
    ("cdr", "old_status", "new_status", "expected"),
    [(0.4, "open", "cleared", "open"), (0.4, "sent", "closed", "sent"), (0.8, "", "sent", "open")],
)
def test_a_referral_survives_a_merge_and_its_undoing(
    sqlite_store, cdr, old_status, new_status, expected
):
    add_eye(sqlite_store, "OLD", ANN, "R", cdr)
    add_eye(sqlite_store, "NEW", ANN, "R", cdr)
    if old_status:
        record_status(sqlite_store, "OLD", old_status)
    record_status(sqlite_store, "NEW", new_status)
    before = [get_recommendation(sqlite_store, x).reason for x in ("OLD", "NEW")]

    merges.merge_patients(sqlite_store, "OLD", "NEW", "Ada")
    assert get_recommendation(sqlite_store, "NEW").state.referral.status == expected
    merges.undo_merge(sqlite_store, "OLD", "NEW", "Ada")

    assert [get_recommendation(sqlite_store, x).reason for x in ("OLD", "NEW")] == before


def test_a_chain_of_merges_is_undone_in_reverse_and_erased_whole(store):
    for patient_id in "ABC":
        add_eye(store, patient_id, ANN, "", 0.4)
    assert [x[:2] for x in merges.list_likely_merges(store, "A")] == [("A", "B"), ("A", "C")]
    merges.merge_patients(store, "A", "B", "Ada")
    merges.merge_patients(store, "B", "C", "Ada")
    for old, new in ("CA", "CC", "AC", "CX"):
        with pytest.raises(OpticDiscError, match=r"already merged|itself|no patient"):
            merges.merge_patients(store, old, new, "Ada")
    with pytest.raises(OpticDiscError, match="merge of 'B' first"):
        merges.undo_merge(store, "A", None, "Ada")
    record_status(store, "A", "open")

    merges.undo_merge(store, "B", None, "Ada")

    assert list_owners(store) == ["B", "B", "C"]
    assert [get_action(store, x) for x in "BC"] == ["refer", "refer"]
    merges.merge_patients(store, "B", "C", "Ada")
    erasure.erase_patient_data(store, plan_patient_erasure(store, "A").selection)
    for table in (schema.patients, schema.patient_merges, schema.photographs):
        assert factories.count_rows(store, table) == 0


def test_the_command_merges_through_repeated_runs(tmp_path):
    clinic, old_id, new_id = Clinic(tmp_path), "OLD-771", "NEW-882"

    def write_instance(name, patient_id, **attributes):
        uid = dicom_files.make_uid(name)
        data = dicom_files.make_jpeg_dicom(PatientID=patient_id, SOPInstanceUID=uid, **attributes)
        clinic.write_input(name, data)

    def list_patients():
        rows = read_csv_rows(clinic.output_directory / "patients.csv")
        return sorted(row["patient_id"] for row in rows)

    write_instance("old.dcm", old_id, PatientName="Temporary^Name")
    write_instance("new.dcm", new_id)
    clinic.write_input("empty.jpg", b"")
    clinic.write_input("later.jpg", b"")
    with use_cached_measurements():
        clinic.run_pipeline(*clinic.write_manifest(f"empty.jpg,{old_id},R,2024-03-01,"))
        assert "the same photograph" in clinic.run_command("merge-patients")
        with clinic.open_store() as store:
            assert len(merges.list_likely_merges(store, old_id)) == 1

        clinic.run_command("merge-patients", old_id, new_id, "--yes")
        assert list_patients() == [new_id]
        write_instance("later.dcm", old_id, PatientName="Temporary^Name")
        manifest = clinic.write_manifest(
            *(f"{name}.jpg,{old_id},R,2024-03-01," for name in ("empty", "later"))
        )
        clinic.run_pipeline(*manifest)
        assert set(clinic.read_column("patient_id").values()) == {new_id}
        assert "No two patients" in clinic.run_command("merge-patients")
        with clinic.open_store() as store:
            sources = [issue_report_data(store, id_).source for id_ in (1, 2, 3)]
        assert {(x["PatientID"], x["PatientName"]) for x in sources} == {
            (new_id, "Invented^Patient0")
        }
        anonymous = Clinic(tmp_path / "anonymous")
        clinic.run_command("export", "--anonymous", "--out", anonymous.output_directory)
        assert len(set(anonymous.read_column("patient_id").values())) == 1
        assert not any(map(anonymous.find_outputs_containing, (old_id, new_id, "Temporary")))

        clinic.run_command("merge-patients", old_id, new_id, "--undo", "--yes")
        assert list_patients() == [new_id, old_id]
        assert list(clinic.read_column("patient_id").values()).count(old_id) == 4

        clinic.run_command("merge-patients", old_id, new_id, "--yes")
        clinic.run_command("forget", "--patient", new_id, "--yes")
        clinic.run_pipeline(*manifest)
        assert not any(map(clinic.find_outputs_containing, (old_id, new_id, "Temporary")))
