"""Tests against a real Orthanc. Only test_orthanc.py runs them, in its network namespace."""

import pytest
from pydicom import uid

from opticdisc.orchestrator.review import corrections
from opticdisc.orchestrator.service.pacs_tasks import PacsOptions
from opticdisc.shared.store import photographs
from opticdisc.shared.store.database import open_store
from tests.helpers import dicom_files
from tests.helpers.clinic import use_cached_measurements
from tests.helpers.dicom_peers import run_pacs_tasks
from tests.helpers.local import list_file_results, read_results_csv, run_cli, run_pending_jobs
from tests.helpers.orthanc import Orthanc
from tests.helpers.photographs import make_photograph


@pytest.fixture(scope="module")
def orthanc_server():
    with Orthanc(LimitFindResults=10) as server, use_cached_measurements():
        yield server


@pytest.fixture
def orthanc(orthanc_server):
    yield orthanc_server
    for patient in orthanc_server.call_api("/patients"):
        orthanc_server.call_api(f"/patients/{patient}", method="DELETE")


@pytest.fixture
def store(sqlite_url):
    with open_store(sqlite_url) as store:
        yield store


def upload_photograph(orthanc, seed, **attributes):
    """All have the same pixels, so they are measured once."""
    data = dicom_files.make_jpeg_dicom(seed, rgb=make_photograph(0), **attributes)
    return orthanc.call_api("/instances", data)


def test_round_trip_with_commitment_and_earlier_visits(orthanc, store):
    upload_photograph(orthanc, 1, PatientID="P1", StudyDate="20220101")
    upload_photograph(orthanc, 2, PatientID="P2", StudyDate="20220101")
    today = upload_photograph(orthanc, 0, PatientID="P1")
    scan_class = uid.OphthalmicTomographyImageStorage
    scan = upload_photograph(orthanc, 3, PatientID="P1", SOPClassUID=scan_class)
    nodes = [orthanc.node]
    options = PacsOptions(
        dicom_port=orthanc.peer_port, send_to=nodes, pull_from=nodes, review_wait_hours=0
    )

    with run_pacs_tasks(options, store, background="storage commitment") as tasks:
        report = orthanc.forward_objects(today["ID"], scan["ID"])
        tasks["pull from ORTHANC"].run_once()
        run_pending_jobs(store)
        tasks["deliver to ORTHANC"].run_once()

    assert [x["SOPInstanceUID"] for x in report["Success"]] == [dicom_files.make_uid("image", 0)]
    assert [x["SOPClassUID"] for x in report["Failures"]] == [scan_class]
    results = [file.result for file in list_file_results(store) if file.result.photograph_id]
    assert sorted((x.patient_id, x.acquisition_date.year) for x in results) == [
        ("P1", 2022),
        ("P1", 2024),
    ]
    series = orthanc.call_api(f"/studies/{today['ParentStudy']}/series")
    assert {x["MainDicomTags"]["Modality"] for x in series} >= {"OP", "OT", "SR"}


def test_pull_retrieves_more_studies_than_one_response_holds(orthanc, tmp_path):
    # Orthanc responds in Latin-1, which has no Ż.
    patient_ids = [f"Żó{seed:02}" for seed in range(12)]
    for seed, patient_id in enumerate(patient_ids):
        upload_photograph(orthanc, seed, PatientID=patient_id, StudyDate=f"2020{seed + 1:02}01")
    arguments = ("pull", "--from", orthanc.node, "--run", tmp_path / "out")

    by_move = run_cli(*arguments, "--patient", "Żó03", "--dicom-port", orthanc.peer_port)
    by_date = run_cli(*arguments, "--since", "2020-04-01", "--until", "2020-06-01")
    remainder = run_cli(*arguments)

    assert "Retrieved 1 photograph." in by_move
    assert "Retrieved 2 photographs; 1 known already." in by_date
    assert "Retrieved 9 photographs; 3 known already." in remainder
    rows = read_results_csv(tmp_path / "out")
    assert sorted(row["patient_id"] for row in rows) == patient_ids
    assert all(row["cdr"] for row in rows)


@pytest.mark.parametrize("keeps_uids", [True, False])
def test_modified_patient_is_not_created_again(orthanc, store, keeps_uids):
    original = upload_photograph(orthanc, 0, PatientID="WRONG")
    options = PacsOptions(dicom_port=orthanc.peer_port, send_to=[orthanc.node], review_wait_hours=0)
    kept_keywords = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"] * keeps_uids
    modification = {"Replace": {"PatientID": "RIGHT"}, "Keep": kept_keywords, "Force": True}

    with run_pacs_tasks(options, store, background="storage commitment") as tasks:

        def measure_and_deliver():
            run_pending_jobs(store)
            tasks["deliver to ORTHANC"].run_once()

        orthanc.forward_objects(original["ID"])
        measure_and_deliver()
        patient_path = f"/patients/{original['ParentPatient']}"
        modified = orthanc.call_api(f"{patient_path}/modify", modification)
        orthanc.call_api(patient_path, method="DELETE")
        orthanc.forward_objects(modified["ID"])
        measure_and_deliver()
        copied_count = len(orthanc.call_api("/instances"))
        with store.read() as connection:
            conflicts = photographs.list_conflicts(connection)
        for conflict in conflicts:
            corrections.resolve_conflict(store, conflict.later_id, "later", "Ada")
        measure_and_deliver()

    assert len(conflicts) == keeps_uids
    assert orthanc.list_patient_ids() == ["RIGHT"]
    instances = orthanc.call_api("/instances")
    assert (len(instances) > copied_count) == keeps_uids
    text = " ".join(str(orthanc.call_api(f"/instances/{id_}/simplified-tags")) for id_ in instances)
    assert "conflict" not in text
    assert "RETAKE" not in text
