"""Intake and the stages, on both databases."""

import numpy as np
import pytest
import sqlalchemy as sa

from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.directory_intake import DirectoryIntake
from opticdisc.orchestrator.intake.incoming import SUBMIT, UPLOAD, WATCH, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.service import retention
from opticdisc.shared.broker.steps import BACKLOG, FUSION, LIVE, PREPARE, Step
from opticdisc.shared.decision.policy import load_policy, parse_policy
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import decisions, job_queue, policies, schema
from opticdisc.shared.store.photographs import get_metadata, list_conflicts
from opticdisc.workers import fusion, models
from opticdisc.workers.stages.driver import StageRunner
from tests.helpers import dicom_files
from tests.helpers.local import (
    ingest_contents,
    list_file_results,
    list_ready_steps,
    run_pending_jobs,
)
from tests.helpers.photographs import encode_image, get_disc_xy_px, make_jpeg, make_photograph

PERMISSIVE_POLICY = "[review]\nmax_disc_risk = 1\nmax_cup_risk = 1\ncdr_range = [0, 1]"


@pytest.fixture
def stages(store):
    return StageRunner(store, Settings())


def read_rows(store, table):
    with store.read() as connection:
        return connection.execute(table.select()).all()


def add_segmented_photograph(store, stages):
    """Return the id of a photograph that waits for fusion alone."""
    ids = [ingest_contents(store, make_jpeg(0))[0].photograph_id]
    for step in (PREPARE, *METHODS):
        stages.run_step(step, ids)
    return ids[0]


def test_fusion_is_ready_once_after_the_last_method(store, stages):
    ids = [ingest_contents(store, make_jpeg(0))[0].photograph_id]

    assert {step.name for step in stages.run_step(PREPARE, ids)} == set(METHODS)
    for method in METHODS[:-1]:
        assert stages.run_step(method, ids) == []
        assert stages.run_step(FUSION, ids) == []
    assert read_rows(store, schema.decisions) == []
    assert [step.name for step in stages.run_step(METHODS[-1], ids)] == [FUSION]
    for step in (FUSION, PREPARE, *METHODS, FUSION):
        assert stages.run_step(step, ids) == []

    assert len(read_rows(store, schema.segmentations)) == len(METHODS)
    assert len(read_rows(store, schema.decisions)) == 1
    assert read_rows(store, schema.jobs) == []


def test_failed_or_empty_method_does_not_affect_the_others(store, monkeypatch):
    run_method = models.run_method

    def inject_fault(name, *args):
        if name == "asm":
            raise ValueError("Doe^Jane")
        return None if name == "eht" else run_method(name, *args)

    monkeypatch.setattr(models, "run_method", inject_fault)
    ingest_contents(store, make_jpeg(0))
    run_pending_jobs(store)

    stored = {row.method: row for row in read_rows(store, schema.segmentations)}
    assert (stored["asm"].failure, stored["eht"].failure) == ("ValueError", None)
    assert stored["eht"].disc is None
    assert list_file_results(store)[0].result.cdr is not None


def test_original_is_deleted_only_when_a_photograph_is_measured(store):
    policies.activate_policy(store, parse_policy(PERMISSIVE_POLICY))
    _, black = ingest_contents(store, make_jpeg(0), encode_image(np.zeros((600, 600, 3), np.uint8)))
    run_pending_jobs(store)

    assert [file.result.status for file in list_file_results(store)] == ["measured", "ungradable"]
    assert [row.photograph_id for row in read_rows(store, schema.originals)] == [
        black.photograph_id
    ]


def test_running_worker_applies_a_new_policy(store, stages):
    ingest_contents(store, make_jpeg(0))
    run_pending_jobs(store, stages)
    policies.activate_policy(store, load_policy("paper"))
    ingest_contents(store, make_jpeg(1))
    run_pending_jobs(store, stages)

    assert [file.result.policy for file in list_file_results(store)] == ["default", "paper"]


def test_fusion_never_replaces_a_persons_decision(store, stages):
    photograph_id = add_segmented_photograph(store, stages)
    run_pending_jobs(store, stages)
    first_id = list_file_results(store)[0].result.decision_id
    manual_decision = PhotographResult(
        photograph_id=photograph_id, status="ungradable", person="ann"
    )
    with store.write() as connection:
        assert decisions.replace_decision(connection, manual_decision, expected_id=first_id)
        assert decisions.replace_decision(connection, manual_decision, expected_id=first_id) is None
        job_queue.enqueue_jobs(connection, [Step(photograph_id=photograph_id, name=FUSION)])

    run_pending_jobs(store, stages)

    assert list_file_results(store)[0].result.person == "ann"
    assert len(read_rows(store, schema.decisions)) == 2


def test_result_is_discarded_if_its_job_was_enqueued_again(store, stages, monkeypatch):
    (ingest_result,) = ingest_contents(store, make_jpeg(0))
    stages.run_step(PREPARE, [ingest_result.photograph_id])

    def enqueue_again(*_):
        with store.write() as connection:
            job_queue.enqueue_jobs(
                connection, [Step(photograph_id=ingest_result.photograph_id, name="eht")]
            )

    monkeypatch.setattr(models, "run_method", enqueue_again)
    stages.run_step("eht", [ingest_result.photograph_id])

    assert read_rows(store, schema.segmentations) == []
    assert Step(photograph_id=ingest_result.photograph_id, name="eht") in list_ready_steps(store)


def test_manual_disc_location_remeasures_a_photograph(store, stages):
    photograph_id = add_segmented_photograph(store, stages)
    with store.write() as connection:
        job_queue.restart_photograph(
            connection, photograph_id, LIVE, seed_point_xy_px=tuple(get_disc_xy_px(0))
        )
    assert [step.name for step in list_ready_steps(store)] == [PREPARE]

    run_pending_jobs(store, stages)

    assert len(read_rows(store, schema.segmentations)) == 2 * len(METHODS)
    assert list_file_results(store)[0].result.cdr is not None


@pytest.mark.parametrize(
    "error", [sa.exc.OperationalError("", None, Exception()), models.ModelError("no model")]
)
def test_outage_or_missing_model_costs_no_attempt(store, stages, monkeypatch, error):
    def raise_error(*_):
        raise error

    (ingest_result,) = ingest_contents(store, make_jpeg(0))
    monkeypatch.setattr("opticdisc.workers.stages.prepare.prepare_photograph", raise_error)

    with pytest.raises(type(error)):
        stages.run_step(PREPARE, [ingest_result.photograph_id])

    assert list_ready_steps(store) == list(ingest_result.steps)


def test_photograph_that_breaks_its_batch_fails_alone(store, monkeypatch):
    verdict = fusion.build_result

    def inject_fault(case, *args):
        return 1 / 0 if case.cup[:, 0].mean() > 320 else verdict(case, *args)

    monkeypatch.setattr(fusion, "build_result", inject_fault)
    ingest_contents(store, make_jpeg(0), make_jpeg(1))
    run_pending_jobs(store)

    valid, broken = (file.result for file in list_file_results(store))
    assert (bool(valid.cdr), broken.status) == (True, "failed")


def test_slow_batch_releases_its_remaining_jobs(store):
    ids = [
        ingest_result.photograph_id
        for ingest_result in ingest_contents(store, make_jpeg(0), make_jpeg(1))
    ]

    steps = StageRunner(store, Settings(step_time_limit_s=1e-6)).run_step(PREPARE, ids)

    assert [step for step in steps if step.photograph_id == ids[1]] == [
        Step(photograph_id=ids[1], name=PREPARE)
    ]


def test_under_a_backlog_single_messages_share_a_batch(store, stages):
    images = [encode_image(make_photograph(0, 64) + np.uint8(shade), "PNG") for shade in range(25)]
    ids = [ingest_result.photograph_id for ingest_result in ingest_contents(store, *images)]

    stages.run_step(PREPARE, ids[:1], fill_batch=True)

    assert [step.photograph_id for step in list_ready_steps(store) if step.name == PREPARE] == ids[
        12:
    ]


def test_backlog_import_reserves_capacity_for_live_photographs(store):
    intake = Intake(store, Settings(backlog_limit_bytes=int(1.5 * len(make_jpeg(0)))))

    ingest_contents(store, make_jpeg(0))
    assert (intake.has_capacity(BACKLOG), intake.has_capacity(LIVE)) == (False, True)
    ingest_contents(store, make_jpeg(1))
    assert not intake.has_capacity(LIVE)
    run_pending_jobs(store)
    assert intake.has_capacity(BACKLOG)


def test_service_keeps_a_photograph_whose_file_is_overwritten(store, tmp_path):
    for data in (make_jpeg(0)[:5000], make_jpeg(0), make_jpeg(1)):
        (tmp_path / "IM1").write_bytes(data)
        arrival = IncomingFile.from_entry(walker.stat_file(str(tmp_path), "IM1"), WATCH)
        Intake(store, Settings()).ingest_files([arrival])
    run_pending_jobs(store)

    assert [(file.overwritten, bool(file.result.cdr)) for file in list_file_results(store)] == [
        (True, True),
        (False, True),
    ]


def test_deleting_a_photograph_cascades_and_its_id_is_not_reused(store, stages):
    first_id = add_segmented_photograph(store, stages)
    run_pending_jobs(store, stages)
    with store.write() as connection:
        connection.execute(schema.photographs.delete())

    for table in schema.metadata.tables.values():
        assert "photograph_id" not in table.c or read_rows(store, table) == []
    assert ingest_contents(store, make_jpeg(0))[0].photograph_id > first_id


def test_path_longer_than_the_index_limit_is_ingested(store):
    path = np.random.default_rng(0).bytes(1900).hex() + "/1.jpg"

    Intake(store, Settings()).ingest_files(
        [IncomingFile.from_bytes(make_jpeg(0), source=UPLOAD, origin="", path=path)]
    )

    assert list_file_results(store)[0].path.endswith(path[-1000:])


def ingest_watched_file(store, directory, data, resolver=None):
    """Overwrite the directory's only file, and ingest it."""
    (directory / "IM1").write_bytes(data)
    arrival = IncomingFile.from_entry(walker.stat_file(str(directory), "IM1"), WATCH)
    return Intake(store, Settings(), resolver).ingest_files([arrival])[0]


def crash_in_prepare(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("opticdisc.workers.stages.prepare.prepare_photograph", lambda *_: 1 / 0)
        run_pending_jobs(store)


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
def test_complete_copy_replaces_a_partial_one_that_appeared_valid(store, tmp_path):
    complete = dicom_files.to_bytes(dicom_files.make_dataset())
    unwritten_bytes = 100 * 3 * make_photograph().shape[1]
    first = ingest_watched_file(
        store, tmp_path, complete[:-unwritten_bytes] + bytes(unwritten_bytes)
    )
    run_pending_jobs(store)
    assert list_file_results(store)[0].result.cdr is not None

    second = ingest_watched_file(store, tmp_path, complete)

    assert second.photograph_id == first.photograph_id
    assert [row.data for row in read_rows(store, schema.originals)] == [complete]
    run_pending_jobs(store)
    assert [bool(file.result.cdr) for file in list_file_results(store)] == [True]


@pytest.mark.parametrize("is_overwritten_first", [False, True])
def test_failed_photograph_is_kept_when_its_file_is_overwritten(
    store, tmp_path, monkeypatch, is_overwritten_first
):
    ingest_watched_file(store, tmp_path, make_jpeg(0))
    if not is_overwritten_first:
        crash_in_prepare(store, monkeypatch)
    ingest_watched_file(store, tmp_path, make_jpeg(1))
    crash_in_prepare(store, monkeypatch)

    assert [file.result.status for file in list_file_results(store)] == ["failed", "failed"]


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
def test_conflict_is_kept_when_its_file_is_overwritten(store, stages, tmp_path):
    for patient_id in "ABC":
        ingest_result = ingest_watched_file(
            store, tmp_path, dicom_files.make_jpeg_dicom(0, PatientID=patient_id)
        )
        stages.run_step(PREPARE, [ingest_result.photograph_id])

    with store.read() as connection:
        later_ids = [conflict.later_id for conflict in list_conflicts(connection)]
        assert [get_metadata(connection, id_).patient_id for id_ in later_ids] == ["B", "C"]


def test_name_pattern_that_rejects_a_file_keeps_a_graders_decision(store, tmp_path):
    photograph_id = ingest_watched_file(store, tmp_path, make_jpeg(0)).photograph_id
    manual_decision = PhotographResult(
        photograph_id=photograph_id, status="ungradable", person="ann"
    )
    with store.write() as connection:
        decisions.save_decisions(connection, [manual_decision])

    assert (
        ingest_watched_file(store, tmp_path, make_jpeg(0), MetadataResolver("(?P<eye>IM)")).status
        == "failed"
    )

    ingest_watched_file(store, tmp_path, make_jpeg(0))
    assert list_file_results(store)[-1].result.person == "ann"


def test_failure_whose_original_expired_is_measured_on_resubmission(store, tmp_path, monkeypatch):
    (tmp_path / "1.jpg").write_bytes(make_jpeg(0))

    def submit_file():
        batches = DirectoryIntake([tmp_path / "1.jpg"]).ingest_batches(
            Intake(store, Settings()), SUBMIT, LIVE, 1
        )
        return [step.name for batch in batches for step in batch.steps]

    assert submit_file() == [PREPARE]
    crash_in_prepare(store, monkeypatch)
    assert submit_file() == []
    assert retention.delete_expired_originals(store, keep_days=0) == 1

    assert submit_file() == [PREPARE]
    run_pending_jobs(store)
    assert [bool(file.result.cdr) for file in list_file_results(store)] == [True]
