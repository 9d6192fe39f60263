"""The DICOM objects of a result, and their delivery to a PACS."""

import io
import socket
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import highdicom as hd
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, evt

from opticdisc.orchestrator.export.dicom import export_dicom
from opticdisc.orchestrator.pacs import objects, scheduling
from opticdisc.orchestrator.pacs.delivery import Delivery
from opticdisc.orchestrator.pacs.peers import Destination, TlsConfig
from opticdisc.orchestrator.pacs.report_data import issue_report_data
from opticdisc.orchestrator.review import corrections
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.orchestrator.service.status import read_status
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.app import create_celery_app
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.domain import geometry
from opticdisc.shared.errors import NotAPhotographError
from opticdisc.shared.images import dicom_header
from opticdisc.shared.images.header_reader import read_header
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import decisions, job_queue, outbox, policies, result_reader, schema
from opticdisc.shared.store.database import open_store
from opticdisc.shared.store.photographs import MetadataCorrection
from opticdisc.shared.store.schema import outbox as outbox_table
from tests.helpers import dicom_files, factories
from tests.helpers.dicom_peers import (
    StoreScp,
    add_decision,
    add_dicom_photograph,
    get_content_items,
    get_reported_cdr,
    get_validation_errors,
)
from tests.helpers.local import ingest_contents, list_file_results
from tests.helpers.servers import find_free_port, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


@pytest.fixture
def sqlite_store(sqlite_url):
    with open_store(sqlite_url) as store:
        yield store


@pytest.fixture
def pacs(program, tmp_path):
    program("dcmconv")
    with StoreScp(tmp_path / "pacs") as server:
        yield server


def make_delivery(port, store, title="PACS", review_wait_s=3600, since=None):
    destination = Destination.parse(f"{title}@127.0.0.1:{port}")
    return Delivery(store, destination, "OPTICDISC", TlsConfig(), review_wait_s, since)


def export_datasets(store, output_directory):
    export_dicom(store, output_directory)
    return {
        dataset.Modality: dataset
        for dataset in map(pydicom.dcmread, output_directory.glob("dicom/*/*"))
    }


def test_objects_belong_to_the_source_study_and_contain_the_result(sqlite_store, tmp_path):
    photograph_id = add_dicom_photograph(sqlite_store, PatientName="Żółć^Ewa", ImageLaterality="R")
    source = dicom_files.make_dataset()

    datasets = export_datasets(sqlite_store, tmp_path)

    assert datasets.keys() == {"SEG", "OT", "SR"}
    for dataset in datasets.values():
        assert (dataset.PatientID, dataset.PatientName) == (source.PatientID, "Żółć^Ewa")
        assert (dataset.StudyInstanceUID, dataset.AccessionNumber) == (
            source.StudyInstanceUID,
            "A0",
        )
        text = " ".join(str(element.value) for element in dataset.iterall() if element.VR != "OB")
        assert "Automated result, for research use only. It does not exclude glaucoma." in text
        assert source.SOPInstanceUID in text
        with pytest.raises(NotAPhotographError):
            read_header(dicom_files.to_bytes(dataset))

    items = get_content_items(datasets["SR"])
    assert datasets["SR"].ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert get_reported_cdr(datasets["SR"]) == 0.5
    ends = [
        items[f"Cup to disc ratio vertical, 90% interval, {end} end"][0]
        for end in ("lower", "upper")
    ]
    assert [end.MeasuredValueSequence[0].NumericValue for end in ends] == [0.4, 0.6]
    assert items["Laterality"][0].ConceptCodeSequence[0].CodeValue == "24028007"
    assert f"model_version={factories.SYNTHETIC_MODEL_VERSION}" in [
        item.TextValue for item in items["Algorithm Parameters"]
    ]

    with sqlite_store.read() as connection:
        result = result_reader.get_results(connection, [photograph_id])[photograph_id]
    disc, cup = datasets["SEG"].pixel_array
    assert np.array_equal(disc, geometry.fill_contour(result.disc, disc.shape))
    assert np.array_equal(cup, geometry.fill_contour(result.cup, cup.shape))
    frame = datasets["SEG"].PerFrameFunctionalGroupsSequence[0]
    reference = frame.DerivationImageSequence[0].SourceImageSequence[0]
    assert reference.ReferencedSOPClassUID == source.SOPClassUID


def test_report_action_follows_the_policys_cdr_limit(sqlite_store, tmp_path):
    def get_recommendation():
        SummaryRefresher(sqlite_store).refresh_summaries()
        items = get_content_items(export_datasets(sqlite_store, tmp_path)["SR"])
        (text,) = (
            item.TextValue for item in items["Comment"] if item.TextValue.startswith("Action")
        )
        return items["Action for the patient"][0].ConceptCodeSequence[0].CodeValue, text

    def set_cdr_limit(cdr_limit):
        policies.activate_policy(sqlite_store, load_policy().replace_cdr_limit(cdr_limit))

    set_cdr_limit(0.9)
    photograph_id = add_dicom_photograph(sqlite_store, ImageLaterality="R")
    assert get_recommendation()[0] == "ROUTINE"
    set_cdr_limit(0.3)
    add_decision(sqlite_store, photograph_id)
    assert get_recommendation()[1].endswith(
        "refer. Right eye: the CDR of 0.50 reaches the limit of 0.3."
    )
    add_decision(sqlite_store, photograph_id, status="review")
    assert "0.50" not in get_recommendation()[1]
    add_decision(sqlite_store, photograph_id, status="measured", person="Ada")
    assert get_recommendation()[0] == "REFER"
    set_cdr_limit(0.9)
    assert get_recommendation()[0] == "ROUTINE"


def test_mask_is_packed_correctly_if_frames_are_not_byte_aligned(sqlite_store):
    report_data = issue_report_data(sqlite_store, add_dicom_photograph(sqlite_store))
    result = replace(report_data.result, width_px=637, height_px=501)

    dataset = objects.build_datasets(replace(report_data, result=result))["segmentation"]

    _, cup = pydicom.dcmread(io.BytesIO(dicom_files.to_bytes(dataset))).pixel_array
    assert np.array_equal(cup, geometry.fill_contour(result.cup, (501, 637)))


def test_dciodvfy_finds_no_error_in_any_version(program, sqlite_store, tmp_path):
    program("dciodvfy")
    photograph_id = add_dicom_photograph(
        sqlite_store, PatientName="Müller^Zoë", ImageLaterality=None, LossyImageCompression="01"
    )
    errors = {}

    for changes in ({}, {"person": "grader", "cdr_low": None}, {"status": "ungradable"}):
        add_decision(sqlite_store, photograph_id, **changes)
        for dataset in export_datasets(sqlite_store, tmp_path).values():
            errors[dataset.SeriesDescription] = get_validation_errors(dataset.filename)

    assert list(errors.values()) == [[]] * 8, errors


def test_report_contains_contours_and_coordinates_in_every_group(sqlite_store):
    report_data = issue_report_data(sqlite_store, add_dicom_photograph(sqlite_store))
    result, source = report_data.result, dicom_files.make_dataset()

    datasets = objects.build_datasets(report_data)

    report = hd.sr.srread(io.BytesIO(dicom_files.to_bytes(datasets["report"]))).content
    disc, cup = (group.roi.value for group in report.get_planar_roi_measurement_groups())
    assert np.allclose(disc[:-1], result.disc + 0.5)
    assert np.allclose(cup[:-1], result.cup_in_disc + 0.5)
    assert np.array_equal(disc[0], disc[-1])
    (result_group,) = report.get_image_measurement_groups()
    (site,) = result_group.finding_sites
    assert (site.value.value, site.topographical_modifier.value) == ("81745001", "81016008")
    items = get_content_items(datasets["report"])
    assert len(items["Measurement Group"]) == sum(
        item.ValueType == "SCOORD"
        for group in items["Measurement Group"]
        for item in group.ContentSequence
    )
    (reference,) = items["Image Library Group"][0].ContentSequence[0].ReferencedSOPSequence
    assert reference.ReferencedSOPInstanceUID == source.SOPInstanceUID
    assert reference.ReferencedSOPClassUID == source.SOPClassUID
    plane = datasets["segmentation"].SharedFunctionalGroupsSequence[0].PlaneOrientationSequence[0]
    assert plane.ImageOrientationPatient == [1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("annotation", ["YES", "NO", None])
def test_overlay_copies_burned_in_annotation_from_the_source(sqlite_store, annotation):
    photograph_id = add_dicom_photograph(sqlite_store, BurnedInAnnotation=annotation)

    overlay = objects.build_datasets(issue_report_data(sqlite_store, photograph_id))["overlay"]

    assert overlay.get("BurnedInAnnotation") == annotation


@pytest.mark.parametrize(("flag", "expected"), [("01", (10, "ISO_10918_1")), ("00", (None, None))])
def test_overlay_is_marked_lossy_with_the_ratio_and_method_of_the_source(
    sqlite_store, flag, expected
):
    photograph_id = add_dicom_photograph(
        sqlite_store,
        LossyImageCompression=flag,
        LossyImageCompressionRatio="10",
        LossyImageCompressionMethod="ISO_10918_1",
    )

    overlay = objects.build_datasets(issue_report_data(sqlite_store, photograph_id))["overlay"]

    assert overlay.LossyImageCompression == "01"
    assert tuple(overlay.get(f"LossyImageCompression{x}") for x in ("Ratio", "Method")) == expected


def test_finding_site_is_the_eye_only_with_a_laterality(sqlite_store):
    photograph_id = add_dicom_photograph(sqlite_store, ImageLaterality=None)

    report = objects.build_datasets(issue_report_data(sqlite_store, photograph_id))["report"]

    items = get_content_items(report)
    sites = {item.ConceptCodeSequence[0].CodeMeaning for item in items["Finding Site"]}
    assert sites == {"Optic nerve head", "Optic cup"}
    assert "Laterality" not in items


@pytest.mark.parametrize(("frame_count", "expected"), [(1, set()), (3, {1})])
def test_frame_number_is_referenced_only_for_multiframe_sources(
    sqlite_store, frame_count, expected
):
    report_data = issue_report_data(sqlite_store, add_dicom_photograph(sqlite_store))
    source = {**report_data.source, "NumberOfFrames": str(frame_count)}

    for dataset in objects.build_datasets(replace(report_data, source=source)).values():
        elements = dataset.iterall()
        frame_numbers = {item.value for item in elements if item.keyword == "ReferencedFrameNumber"}
        assert frame_numbers == expected


@pytest.mark.parametrize("offset", ["+0930", "-0500", "CET", None])
def test_times_use_the_source_time_zone_or_the_local_one(sqlite_store, tmp_path, offset):
    add_dicom_photograph(sqlite_store, TimezoneOffsetFromUTC=offset)
    now = datetime.now(UTC).astimezone()

    for dataset in export_datasets(sqlite_store, tmp_path).values():
        stored_offset = dataset.TimezoneOffsetFromUTC
        assert stored_offset == (offset if offset in ("+0930", "-0500") else f"{now:%z}")
        issued = datetime.strptime(
            dataset.ContentDate + dataset.ContentTime + stored_offset, "%Y%m%d%H%M%S%z"
        )
        assert abs(issued - now) < timedelta(minutes=10)


@pytest.mark.parametrize(
    "value", ["10,5", "Żółć 眼", "a\\b\\", "1e999", "^=^=^=^=", "9" * 99, "\x1b"]
)
def test_invalid_header_values_do_not_prevent_export(sqlite_store, value):
    report_data = issue_report_data(sqlite_store, add_dicom_photograph(sqlite_store))
    source = dict.fromkeys(dicom_header._STORED_KEYWORDS, value) | {"LossyImageCompression": "01"}

    for dataset in objects.build_datasets(replace(report_data, source=source)).values():
        parsed = pydicom.dcmread(io.BytesIO(dicom_files.to_bytes(dataset)))
        assert parsed.SOPInstanceUID == dataset.SOPInstanceUID
        assert parsed.get("LossyImageCompressionRatio") in (None, float("inf"))


def test_build_failure_is_counted_and_other_results_are_exported(sqlite_store, tmp_path):
    corrupt_id, _ = (add_dicom_photograph(sqlite_store, seed) for seed in range(2))
    with sqlite_store.write() as connection:
        update = schema.preparations.update().filter_by(photograph_id=corrupt_id)
        connection.execute(update.values(preview_jpeg=b"not a JPEG"))

    summary = export_dicom(sqlite_store, tmp_path)

    assert "1 with numbers" in summary
    assert f"Could not be made: 1, such as id:{corrupt_id}" in summary


def test_repeated_export_is_byte_identical(sqlite_store, tmp_path):
    photograph_id = add_dicom_photograph(sqlite_store)
    export_dicom(sqlite_store, tmp_path / "a")
    add_decision(sqlite_store, photograph_id, doubt=0.01)
    export_dicom(sqlite_store, tmp_path / "b")

    first, second = (
        {path.name: path.read_bytes() for path in tmp_path.glob(f"{name}/*/*/*")} for name in "ab"
    )

    assert len(first) == 3
    assert first == second


def test_invalid_header_values_are_copied_but_never_used_in_paths(sqlite_store, tmp_path):
    invalid_values = {
        "PatientID": "../../x" * 12,
        "StudyInstanceUID": "../1.02",
        "PatientSex": "female",
    }
    add_dicom_photograph(
        sqlite_store, SOPInstanceUID="../../y", StudyDate="1.3.24", **invalid_values
    )

    datasets = export_datasets(sqlite_store, tmp_path / "out")

    assert len(list(tmp_path.rglob("*.dcm"))) == len(datasets) == 3
    assert all(datasets["SR"].get(keyword) == value for keyword, value in invalid_values.items())


@pytest.mark.parametrize("status", ["review", "ungradable", "failed"])
def test_only_a_measured_result_has_measurements(sqlite_store, tmp_path, status):
    add_dicom_photograph(sqlite_store, status=status)

    datasets = export_datasets(sqlite_store, tmp_path)

    assert datasets.keys() == {"OT", "SR"}
    assert get_reported_cdr(datasets["SR"]) == "Not assessed"
    assert "NumericValue" not in {element.keyword for element in datasets["SR"].iterall()}
    assert datasets["OT"].ImageComments.startswith("Not assessed")


def test_fuse_changes_need_resend_but_withdrawals_and_gradings_do_not(store, pacs):
    photograph_id = add_dicom_photograph(store)
    delivery = make_delivery(pacs.port, store)

    def decide_and_get_sent_cdrs(**changes):
        add_decision(store, photograph_id, **changes)
        delivery.deliver_results()
        return [get_reported_cdr(report) for report in pacs.read_received_datasets("SR")]

    assert decide_and_get_sent_cdrs() == [0.5]
    assert decide_and_get_sent_cdrs(cdr=0.55) == [0.5]
    assert scheduling.count_stale_reports(store) == 1
    assert decide_and_get_sent_cdrs(cdr=0.5) == [0.5]
    assert scheduling.count_stale_reports(store) == 0
    assert decide_and_get_sent_cdrs(cdr=0.55) == [0.5]
    assert scheduling.resend_stale_reports(store) == 1
    assert decide_and_get_sent_cdrs() == [0.5, 0.55]
    assert decide_and_get_sent_cdrs(status="review") == [0.5, 0.55, "Not assessed"]
    assert decide_and_get_sent_cdrs(status="measured", person="grader") == [
        0.5,
        0.55,
        "Not assessed",
        0.55,
    ]

    *previous, last = pacs.read_received_datasets("SR")
    series = last.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    referenced_uids = [item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in series]
    assert referenced_uids == [report.SOPInstanceUID for report in previous]
    for modality in ("SEG", "OT"):
        *previous, last = pacs.read_received_datasets(modality)
        referenced_uids = [
            item.ReferencedSOPInstanceUID for item in last.ReferencedInstanceSequence
        ]
        assert referenced_uids == [dataset.SOPInstanceUID for dataset in previous]


def test_report_is_replaced_once_when_the_other_eye_changes_its_action(store, pacs):
    delivery = make_delivery(pacs.port, store)
    large_cup = {"cdr": 0.9, "cdr_low": 0.85, "cdr_high": 0.95}

    def add_photograph(seed, patient, eye):
        return add_dicom_photograph(store, seed, PatientID=patient, ImageLaterality=eye)

    def get_sent_actions(patient, seed):
        SummaryRefresher(store).refresh_summaries()
        delivery.deliver_results()
        delivery.deliver_results()
        source = dicom_files.make_dataset(seed).SOPInstanceUID
        return [
            get_content_items(report)["Action for the patient"][0].ConceptCodeSequence[0].CodeValue
            for report in pacs.read_received_datasets("SR")
            if report.PatientID == patient
            and source in [element.value for element in report.iterall()]
        ]

    add_photograph(0, "P1", "R")
    assert get_sent_actions("P1", 0) == ["ROUTINE"]
    left = add_photograph(1, "P1", "L")
    add_decision(store, left, **large_cup)
    assert get_sent_actions("P1", 0) == ["ROUTINE", "REFER"]
    add_decision(store, left, cdr=0.5, cdr_low=0.4, cdr_high=0.6, person="Ada")
    assert get_sent_actions("P1", 0) == ["ROUTINE", "REFER", "ROUTINE"]

    add_photograph(2, "P2", "R")
    assert get_sent_actions("P2", 2) == ["ROUTINE"]
    add_photograph(3, "P2", "L")
    assert get_sent_actions("P2", 2) == ["ROUTINE"]

    # A change by `reprocess` waits for --resend.
    add_photograph(4, "P3", "R")
    left = add_photograph(5, "P3", "L")
    assert get_sent_actions("P3", 4) == ["ROUTINE"]
    add_decision(store, left, **large_cup)
    assert get_sent_actions("P3", 4) == ["ROUTINE"]


def test_result_in_review_is_sent_only_after_review_wait(store, pacs):
    add_dicom_photograph(store, status="review")

    make_delivery(pacs.port, store, review_wait_s=3600).deliver_results()
    assert pacs.read_received_datasets() == []

    make_delivery(pacs.port, store, review_wait_s=0).deliver_results()
    assert [get_reported_cdr(report) for report in pacs.read_received_datasets("SR")] == [
        "Not assessed"
    ]


@pytest.mark.parametrize("cause", ["a late cup", "a grader's click", "a retry"])
def test_change_not_caused_by_a_policy_is_sent_without_resend(sqlite_store, cause):
    photograph_id = add_dicom_photograph(sqlite_store, status="review")
    with sqlite_store.write() as connection:
        copy = dict(connection.execute(schema.evidence.select()).one()._mapping)
        copy |= {"id": 99, "cup_id": 1 if cause == "a late cup" else None}
        connection.execute(schema.evidence.insert(), copy)
        if cause == "a grader's click":
            connection.execute(schema.photographs.update(), {"seed_x_px": 1})
    if cause == "a retry":
        add_decision(sqlite_store, photograph_id, status="failed", evidence_id=None)
    scheduling.plan_deliveries(sqlite_store, "PACS", review_wait_s=0)
    scheduling.confirm_delivery(
        sqlite_store,
        "PACS",
        photograph_id,
        scheduling.issue_report(sqlite_store, photograph_id)[-1].number,
    )
    assert outbox.list_pending_deliveries(sqlite_store, "PACS", 9) == []

    add_decision(sqlite_store, photograph_id, status="measured", evidence_id=99)
    scheduling.plan_deliveries(sqlite_store, "PACS", review_wait_s=0)

    assert len(outbox.list_pending_deliveries(sqlite_store, "PACS", 9)) == 1


def test_patient_correction_reissues_the_report_without_old_demographics(sqlite_store, pacs):
    photograph_id = add_dicom_photograph(sqlite_store)
    delivery = make_delivery(pacs.port, sqlite_store)
    delivery.deliver_results()

    corrections.correct_metadata(
        sqlite_store, [photograph_id], MetadataCorrection(patient_id="P9", eye="R"), "Ada"
    )
    delivery.deliver_results()

    _, report = pacs.read_received_datasets("SR")
    assert (report.PatientID, report.PatientName, report.PatientBirthDate) == ("P9", "", "")
    assert get_content_items(report)["Laterality"][0].ConceptCodeSequence[0].CodeMeaning == "Right"


def test_photograph_without_a_study_is_not_sent(sqlite_store, pacs, tmp_path):
    factories.add_photographs(sqlite_store, 1, patient_id="P1")

    make_delivery(pacs.port, sqlite_store, review_wait_s=0).deliver_results()

    assert pacs.read_received_datasets() == []
    assert "no DICOM study: 1" in export_dicom(sqlite_store, tmp_path)


def test_destination_receives_the_current_result_after_an_outage(program, sqlite_store, tmp_path):
    program("dcmconv")
    photograph_id, port = add_dicom_photograph(sqlite_store), find_free_port()
    delivery = make_delivery(port, sqlite_store)
    delivery.deliver_results()
    ((_, delivered_count, pending_count, failure),) = outbox.count_deliveries(sqlite_store)
    assert (delivered_count, pending_count) == (0, 1)
    assert "does not answer" in failure
    add_decision(sqlite_store, photograph_id, cdr=0.7)

    with StoreScp(tmp_path / "pacs", port=port) as pacs:
        wait_until(
            lambda: delivery.deliver_results() or pacs.read_received_datasets(),
            description="a retry",
        )

    assert [get_reported_cdr(report) for report in pacs.read_received_datasets("SR")] == [0.7]
    assert outbox.count_deliveries(sqlite_store) == [("PACS", 1, 0, "")]


def test_status_reports_a_configured_destination_that_stays_down(store, broker_url):
    settings = Settings(broker_url=broker_url)
    app = create_celery_app(settings)
    add_dicom_photograph(store)
    make_delivery(find_free_port(), store).deliver_results()

    def get_problems(destinations):
        heartbeats.publish_heartbeat(
            app, heartbeats.NodeStatus(name="orchestrator", destinations=destinations)
        )
        return [text for text in read_status(store, settings).problems if "PACS" in text]

    assert get_problems(["PACS"]) == []
    with store.write() as connection:
        connection.execute(outbox_table.update().values(due_at=schema.now() - 61))
    assert get_problems([]) == []
    assert "does not answer" in get_problems(["PACS"])[0]


def test_second_orchestrator_does_not_send_while_the_first_has_the_lease(store, pacs):
    add_dicom_photograph(store)
    second = make_delivery(pacs.port, store)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        first = threading.Thread(
            target=make_delivery(listener.getsockname()[1], store).deliver_results
        )
        first.start()
        with listener.accept()[0]:
            second.deliver_results()
            assert pacs.read_received_datasets() == []
    first.join()

    second.deliver_results()

    assert len(pacs.read_received_datasets()) == 3


def test_lease_of_a_dead_orchestrator_expires(store, monkeypatch):
    monkeypatch.setattr(job_queue, "LIFETIME_S", 0.2)
    dead, second = job_queue.Lease(store, "PACS"), job_queue.Lease(store, "PACS")
    assert dead.acquire_lease()
    monkeypatch.undo()

    wait_until(second.acquire_lease)
    dead.release_lease()

    assert not dead.acquire_lease()


def test_hung_destination_does_not_block_others(sqlite_store, pacs):
    add_dicom_photograph(sqlite_store)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hung = make_delivery(listener.getsockname()[1], sqlite_store, "HUNG")
        thread = threading.Thread(target=hung.deliver_results)
        thread.start()
        with listener.accept()[0]:
            make_delivery(pacs.port, sqlite_store).deliver_results()
            assert len(pacs.read_received_datasets()) == 3
            assert thread.is_alive()
    thread.join()

    assert [row[:3] for row in outbox.count_deliveries(sqlite_store)] == [
        ("HUNG", 0, 1),
        ("PACS", 1, 0),
    ]


@pytest.mark.parametrize("status_code", [0x0000, 0x0111], ids=["success", "duplicate"])
def test_rejected_result_is_retried_with_its_uids_without_blocking_others(
    sqlite_store, monkeypatch, status_code
):
    # `Receiver` enables this for the whole process.
    monkeypatch.setattr("pynetdicom._config.UNRESTRICTED_STORAGE_SERVICE", False)
    for seed in range(2):
        add_dicom_photograph(sqlite_store, seed)
    rejected_ids, store_requests = {"P0000"}, []

    def handle_store(event):
        store_requests.append((event.dataset.PatientID, event.dataset.SOPInstanceUID))
        return 0xA700 if event.dataset.PatientID in rejected_ids else status_code

    # Like many PACS, this one does not support Segmentation.
    peer = AE()
    peer.add_supported_context(uid.SecondaryCaptureImageStorage)
    peer.add_supported_context(uid.ComprehensiveSRStorage)
    handlers = [(evt.EVT_C_STORE, handle_store)]
    server = peer.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    try:
        delivery = make_delivery(server.server_address[1], sqlite_store)
        delivery.deliver_results()
        ((_, delivered_count, pending_count, failure),) = outbox.count_deliveries(sqlite_store)
        assert (delivered_count, pending_count) == (1, 1)
        assert "A700" in failure

        rejected_ids.clear()
        with sqlite_store.write() as connection:
            connection.execute(
                outbox_table.update().where(outbox_table.c.attempts > 0), {"due_at": 0}
            )
        delivery.deliver_results()
    finally:
        peer.shutdown()

    assert outbox.count_deliveries(sqlite_store) == [("PACS", 2, 0, "")]
    assert (len(store_requests), len(set(store_requests))) == (6, 4)


def test_new_destination_receives_old_results_only_with_since(store):
    old, graded = (add_dicom_photograph(store, seed) for seed in range(2))
    with store.write() as connection:
        connection.execute(schema.photographs.update(), {"arrived_at": 1e9})
    add_decision(store, graded, person="grader")
    new = add_dicom_photograph(store, 2)

    def get_pending_ids(**options):
        make_delivery(find_free_port(), store, **options).deliver_results()
        return {row.photograph_id for row in outbox.list_pending_deliveries(store, "PACS", 9)}

    assert get_pending_ids() == {graded, new}
    assert outbox.register_destination(store, "PACS") == outbox.register_destination(store, "PACS")
    assert get_pending_ids(since=1e9) == {old, graded, new}


def test_same_id_from_two_issuers_is_two_patients_and_round_trips(store):
    sent = [
        dicom_files.make_jpeg_dicom(seed, PatientID="007", IssuerOfPatientID=issuer)
        for seed, issuer in enumerate(["NORTH", "SOUTH", "NORTH", "SOUTH"])
    ]
    south_id = ingest_contents(store, *sent)[1].photograph_id
    with store.write() as connection:
        decisions.save_decisions(
            connection, [PhotographResult(photograph_id=south_id, status="failed")]
        )

    assert [file.result.patient_id for file in list_file_results(store)] == ["007", "007@SOUTH"] * 2
    report = objects.build_datasets(issue_report_data(store, south_id))["report"]
    assert (report.PatientID, report.IssuerOfPatientID) == ("007", "SOUTH")
    assert report.PatientBirthDate == "19500101"
