"""A conflict or a failure is never a clinical action in a PACS."""

import pytest

from opticdisc.orchestrator.pacs import objects
from opticdisc.orchestrator.pacs.delivery import Delivery
from opticdisc.orchestrator.pacs.peers import Destination, TlsConfig
from opticdisc.orchestrator.pacs.report_data import issue_report_data
from opticdisc.orchestrator.review import corrections
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import outbox, photographs
from opticdisc.shared.store.database import open_store
from tests.helpers import dicom_files
from tests.helpers.dicom_peers import (
    StoreScp,
    add_decision,
    add_dicom_photograph,
    get_content_items,
    get_reported_cdr,
    get_validation_errors,
)
from tests.helpers.local import ingest_contents, run_pending_jobs


@pytest.fixture
def pacs(program, tmp_path):
    program("dcmconv")
    with StoreScp(tmp_path / "pacs") as server:
        yield server


def deliver_results(store, pacs):
    """Return the patient and the CDR of every report that the PACS has."""
    destination = Destination.parse(f"PACS@127.0.0.1:{pacs.port}")
    Delivery(store, destination, "OPTICDISC", TlsConfig(), 3600).deliver_results()
    return [(x.PatientID, get_reported_cdr(x)) for x in pacs.read_received_datasets("SR")]


def resend_with_other_patient(store, first_id):
    with store.write() as connection:
        photographs.overwrite_original(connection, first_id, dicom_files.make_jpeg_dicom(0))
    resent = dicom_files.make_jpeg_dicom(0, PatientID="P9", StudyInstanceUID="1.2.9")
    (result,) = ingest_contents(store, resent)
    run_pending_jobs(store)
    return result.photograph_id


def test_conflict_is_not_reported_and_the_withdrawal_goes_to_the_kept_patient(store, pacs):
    first_id = add_dicom_photograph(store)
    assert deliver_results(store, pacs) == [("P0000", 0.5)]

    later_id = resend_with_other_patient(store, first_id)
    assert deliver_results(store, pacs) == [("P0000", 0.5)]
    corrections.resolve_conflict(store, later_id, "later", "Ada")

    assert deliver_results(store, pacs) == [("P0000", 0.5), ("P9", "Not assessed")]
    first, withdrawal = pacs.read_received_datasets("SR")
    assert withdrawal.StudyInstanceUID == "1.2.9"
    assert first.SOPInstanceUID in [element.value for element in withdrawal.iterall()]
    assert "Action for the patient" not in get_content_items(withdrawal)
    assert get_validation_errors(withdrawal.filename) == []


@pytest.mark.parametrize(("keep", "expected"), [("first", [("P0000", 0.5)]), ("later", [])])
def test_unsent_result_waits_for_settle(store, pacs, keep, expected):
    first_id = add_dicom_photograph(store)
    later_id = resend_with_other_patient(store, first_id)
    assert deliver_results(store, pacs) == []
    assert "opticdisc settle" in outbox.count_deliveries(store)[0].failure

    corrections.resolve_conflict(store, later_id, keep, "Ada")
    outbox.mark_due(store, "PACS", [first_id])

    assert deliver_results(store, pacs) == expected
    assert sum(counts.waiting for counts in outbox.count_deliveries(store)) == 0


@pytest.mark.parametrize(
    ("other_cdr", "other_eye", "expected_action"),
    [(None, None, ""), (0.4, "R", ""), (0.4, "L", "routine"), (0.9, "R", "refer")],
)
def test_crash_is_no_retake_and_hides_no_referral(
    sqlite_url, other_cdr, other_eye, expected_action
):
    with open_store(sqlite_url) as store:
        ids = [add_dicom_photograph(store, PatientID="P1", ImageLaterality="L")]
        crash = PhotographResult.from_crash(ids[0], "prepare", "MemoryError")
        add_decision(store, ids[0], status=crash.status, reason=crash.reason, cdr=None)
        if other_cdr:
            ids.append(add_dicom_photograph(store, 1, PatientID="P1", ImageLaterality=other_eye))
            interval = {"cdr_low": other_cdr - 0.05, "cdr_high": other_cdr + 0.05}
            add_decision(store, ids[1], cdr=other_cdr, **interval)

        reports = [issue_report_data(store, id_) for id_ in ids]

    for report_data in reports:
        assert report_data.action == expected_action
        text = str(objects.build_datasets(report_data)["report"])
        assert "retake" not in text.lower()
        assert "MemoryError" not in text + report_data.headline + report_data.recommendation
