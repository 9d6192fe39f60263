"""Any sequence of commands, with simulated kills, preserves the four invariants of docs/records.md.

On SQLite the store is an output directory of `run`, and on PostgreSQL a service's. For a long run:

    SEQUENCES=300 pytest tests/opticdisc/cli/test_any_sequence.py
"""

import hashlib
import os
import shutil
import tempfile
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from opticdisc.cli.options.inputs import open_input
from opticdisc.orchestrator.export.masks import encode_mask_png
from opticdisc.orchestrator.export.results_csv import to_result_row
from opticdisc.orchestrator.intake.incoming import SUBMIT, UPLOAD, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.walker import FileEntry
from opticdisc.orchestrator.pacs.objects import SOP_CLASSES
from opticdisc.orchestrator.pacs.report_data import issue_report_data
from opticdisc.orchestrator.screening.history import load_patient_history
from opticdisc.shared.broker.steps import LIVE
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import files, photographs, policies, referrals, schema
from opticdisc.shared.store.database import Store, get_run_store_url, open_store
from opticdisc.shared.store.summaries import EyeSummary, PatientSummary, SummaryFilter, SummaryQuery
from tests.helpers import dicom_files, local
from tests.helpers.clinic import (
    Clinic,
    grade_photograph,
    make_cached_jpeg,
    read_csv_rows,
    resume_pending_jobs,
    use_cached_measurements,
)
from tests.helpers.local import run_cli

PATHS = st.sampled_from(["a", "b", "x/c", "x/d"])
CONTENT_NAMES = st.sampled_from(["jpeg 0", "jpeg 0", "jpeg 1", "of A", "of B", "conflict", "empty"])
# These patient ids are also valid photograph ids.
PATIENTS = st.sampled_from(["1", "2"])
EYES, DATES = st.sampled_from("LR"), st.sampled_from(["2024-03-01", "2024-09-01"])
MANIFEST_ROWS = st.tuples(PATIENTS, EYES | st.just(""), DATES | st.just(""))
CORRECTIONS = st.one_of(
    st.tuples(st.just("patient"), PATIENTS | st.just("7")),
    st.tuples(st.just("eye"), EYES),
    st.tuples(st.just("date"), DATES),
)
REFERRAL_STATUSES = st.sampled_from(["open", "open", "sent", "closed", "cleared"])
INDICES = st.integers(0, 7)
# How many transactions and file operations succeed before the command is killed.
KILL_POINTS = st.none() | st.integers(0, 4) | st.integers(0, 30)
COLUMNS = {"patient": "patient_id", "eye": "eye", "date": "date"}


@cache
def make_content(name):
    if name.startswith("jpeg"):
        return make_cached_jpeg(int(name[-1]))
    if name == "empty":
        return b""
    issuer, seed = {"of A": ("A", 0), "of B": ("B", 1), "conflict": ("A", 1)}[name]
    return dicom_files.make_jpeg_dicom(
        seed,
        PatientID="7",
        IssuerOfPatientID=issuer,
        PatientName=f"Planted{issuer}",
        SOPInstanceUID=dicom_files.make_uid(issuer),
        ImageLaterality=None,
    )


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


class SimulatedKill(BaseException):
    """Simulates SIGKILL: `except Exception` does not catch it."""


@contextmanager
def kill_after_operations(operation_count):
    counter = count()

    def add_kill_point(function):
        def call_or_kill(*arguments, **options):
            if next(counter) >= operation_count:
                raise SimulatedKill
            return function(*arguments, **options)

        return call_or_kill

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedKill):
        patch.setattr(Store, "write", add_kill_point(Store.write))
        for name in ("replace", "write_bytes", "unlink"):
            patch.setattr(Path, name, add_kill_point(getattr(Path, name)))
        yield


class UserAction(NamedTuple):
    """A user's action on one file. `kind` is "graded", or the corrected field: see `COLUMNS`."""

    person: str
    file_id: int
    sha256: str
    kind: str
    value: str = ""


class CommandStateMachine(RuleBasedStateMachine):
    def __init__(self, create_database, patch):
        super().__init__()
        self.clinic, self.patch = Clinic(Path(tempfile.mkdtemp()).resolve()), patch
        self.is_local = create_database is None
        self.store = open_store(
            get_run_store_url(self.clinic.output_directory) if self.is_local else create_database()
        )
        if not self.is_local:
            patch.setenv("OPTICDISC_DATABASE_URL", self.store.url)
        self.user_names = (f"person{index}" for index in count())
        # The model: the input files, the manifest's rows, and the user actions in order.
        self.input_files, self.manifest_rows, self.user_actions = {}, {}, []
        self.erased_hashes, self.patient_id_by_issuer = set(), {}
        # The authors of each patient's referral events, and the patients whom a grader referred.
        self.event_authors, self.referred_patients = defaultdict(set), set()

    def teardown(self):
        self.store.close()
        shutil.rmtree(self.clinic.root_directory)

    @initialize(
        contents=st.lists(CONTENT_NAMES, min_size=3, max_size=3), export_dicom=st.booleans()
    )
    def populate_inputs(self, contents, export_dicom):
        for path, name in zip(("a", "b", "x/c"), contents, strict=True):
            self._write_input(path, name)
        self._ingest_inputs(None)
        self._export_and_check("--labels", *["--dicom"] * export_dicom)

    @rule(path=PATHS, name=CONTENT_NAMES, kill_after=KILL_POINTS)
    def write_file(self, path, name, kill_after):
        self._write_input(path, name)
        self._ingest_inputs(kill_after)

    @rule(choice_index=INDICES, path=PATHS, keep=st.booleans(), kill_after=KILL_POINTS)
    def copy_or_move_file(self, choice_index, path, keep, kill_after):
        source = _pick_item(sorted(self.input_files), choice_index)
        self._write_input(path, self.input_files[source])
        if not keep and source != path:
            del self.input_files[source]
            (self.clinic.input_directory / source).unlink()
        self._ingest_inputs(kill_after)

    @rule()
    def move_input_directory(self):
        self.clinic.input_directory = self.clinic.input_directory.rename(
            f"{self.clinic.input_directory}_"
        )
        self._ingest_inputs(None)

    @rule(
        edits=st.dictionaries(PATHS, MANIFEST_ROWS | st.none(), min_size=1), kill_after=KILL_POINTS
    )
    def edit_manifest(self, edits, kill_after):
        self.manifest_rows = {
            path: row for path, row in (self.manifest_rows | edits).items() if row
        }
        self._ingest_inputs(kill_after)

    @rule()
    def submit_inputs(self):
        self._submit_inputs()
        self._reopen_store()

    @rule(name=CONTENT_NAMES)
    def upload_file(self, name):
        incoming = IncomingFile.from_bytes(
            make_content(name), source=UPLOAD, origin="desk", path="sent"
        )
        Intake(self.store, Settings()).ingest_files([incoming])
        resume_pending_jobs(self.store)
        self._reopen_store()

    @rule(choice_index=INDICES, approve=st.booleans())
    def grade_photograph(self, choice_index, approve):
        gradable_statuses = ("measured", "review") + ("ungradable",) * (not approve)
        if file := _pick_item(
            [file for file in self._list_files() if file.result.status in gradable_statuses],
            choice_index,
        ):
            grade_photograph(
                self.store,
                file.result.photograph_id,
                person := next(self.user_names),
                approve=approve,
            )
            self._record_action(person, file, "graded")
            self._reopen_store()

    @rule(choice_index=INDICES, correction=CORRECTIONS, kill_after=KILL_POINTS)
    def correct_metadata(self, choice_index, correction, kill_after):
        if file := _pick_item(
            [file for file in self._list_files() if file.result.photograph_id], choice_index
        ):
            self.patch.setenv("LOGNAME", person := next(self.user_names))
            target = f"id:{file.result.photograph_id}"
            self._record_action(person, file, *correction)
            output = self._run_command(
                kill_after,
                "correct",
                target,
                f"--{correction[0]}",
                correction[1],
                allow_partial=True,
            )
            assert {file.path, correction[1]} <= set(output.split())

    @rule(patient=PATIENTS)
    def pass_patient_id_as_photograph_id(self, patient):
        photograph_ids = {
            file.result.photograph_id
            for file in self._list_files()
            if file.result.patient_id == patient
        }
        if photograph_ids - {None, int(patient)}:
            with pytest.raises(OpticDiscError, match="a patient"):
                self._run_command(None, "correct", patient, "--eye", "L")

    @rule(choice_index=INDICES, status=REFERRAL_STATUSES, kill_after=KILL_POINTS)
    def record_referral(self, choice_index, status, kill_after):
        if patient := _pick_item(self._list_patient_ids(), choice_index):
            self.patch.setenv("LOGNAME", person := next(self.user_names))
            self.referred_patients.discard(patient)
            options = ("--status", status, "--note", f"Planted{patient}")
            self._run_command(kill_after, "referral", patient, *options)
            self.event_authors[patient].add(person)
            if status == "open":
                self.referred_patients.add(patient)

    @rule(keep=st.sampled_from(["first", "later", "both"]), kill_after=KILL_POINTS)
    def resolve_conflict(self, keep, kill_after):
        with self.store.read() as connection:
            conflicts = photographs.list_conflicts(connection)
        for conflict in conflicts[:1]:
            self.patch.setenv("LOGNAME", person := next(self.user_names))
            discarded_id = {"first": conflict.later_id, "later": conflict.first_id}.get(keep)
            for file in self._list_files():
                if discarded_id and file.result.photograph_id == discarded_id:
                    self._record_action(person, file, "graded")
            arguments = ("settle", f"id:{conflict.later_id}", "--keep", keep)
            self._run_command(
                kill_after, *arguments, allow_partial=True, repeat_error="is in no conflict"
            )
            resume_pending_jobs(self.store)
            self._reopen_store()

    @rule(policy=st.sampled_from(["paper", "default"]), kill_after=KILL_POINTS)
    def apply_policy(self, policy, kill_after):
        self._run_command(kill_after, "fuse", "--policy", policy)

    @rule(kill_after=KILL_POINTS)
    def reprocess_method(self, kill_after):
        self._run_command(kill_after, "reprocess", "--method", "eht", "--all")

    @rule(kill_after=KILL_POINTS, dicom=st.booleans())
    def export_results(self, kill_after, dicom):
        with kill_after_operations(float("inf") if kill_after is None else kill_after):
            self._export_and_check(*["--dicom"] * dicom)
        self._reopen_store()

    @rule(choice_index=INDICES, kill_after=KILL_POINTS)
    def erase_patient(self, choice_index, kill_after):
        files_before = self._list_files()
        if not (patient := _pick_item(self._list_patient_ids(), choice_index)):
            return
        self.event_authors.pop(patient, None)
        self.referred_patients.discard(patient)
        erased_file_ids = {
            file.file_id for file in files_before if file.result.patient_id == patient
        }
        hashes = {
            self._get_file_hashes()[file.file_id]
            for file in files_before
            if file.file_id in erased_file_ids
        }
        self._check_issuers()
        issuers = [
            issuer
            for issuer, patient_id in self.patient_id_by_issuer.items()
            if patient_id == patient
        ]
        names = [f"Planted{suffix}".encode() for suffix in (patient, *issuers)]
        self.erased_hashes |= hashes
        # Another patient's duplicate may still have the metadata of an erased file.
        self.user_actions = [
            action._replace(file_id=None) if action.file_id in erased_file_ids else action
            for action in self.user_actions
        ]

        arguments = ("forget", "--patient", patient, "--yes")
        self._run_command(
            kill_after, *arguments, allow_partial=True, repeat_error="no such patient"
        )

        if not self.is_local:
            self._export_and_check()
        for issuer in issuers:
            del self.patient_id_by_issuer[issuer]
        remaining_file_ids = {file.file_id for file in self._list_files()}
        assert remaining_file_ids.isdisjoint(erased_file_ids)
        assert (
            remaining_file_ids
            >= {file.file_id for file in files_before if file.result.photograph_id}
            - erased_file_ids
        )
        outputs = [
            path
            for path in self.clinic.output_directory.rglob("*")
            if "opticdisc.db" not in path.name
        ]
        all_content = b"".join(
            [self._dump_text_columns(), *(path.read_bytes() for path in outputs if path.is_file())]
        )
        assert not [name for name in names if name in all_content]

    @invariant()
    def check_user_actions_persist(self):
        rows, hashes = (
            {file.file_id: to_result_row(file.result) for file in self._list_files()},
            self._get_file_hashes(),
        )
        with self.store.read() as connection:
            recorded_users = set(connection.scalars(sa.select(schema.decisions.c.person)))
            recorded_users |= set(
                connection.scalars(sa.select(schema.metadata_assertions.c.author))
            )
        for index, action in enumerate(self.user_actions):
            if action.file_id is None:
                continue
            assert (hashes.get(action.file_id), action.person in recorded_users) == (
                action.sha256,
                True,
            ), action
            # Only a later action on the same content can supersede this one.
            later_actions = [
                later
                for later in self.user_actions[index:]
                if (later.sha256, later.kind) == (action.sha256, action.kind)
            ]
            row = rows[action.file_id]
            if action.kind == "graded":
                assert row["reviewed_by"] in {later.person for later in later_actions}, action
            else:
                assert str(row[COLUMNS[action.kind]]) in {later.value for later in later_actions}, (
                    action
                )

    @invariant()
    def check_referrals_persist(self):
        with self.store.read() as connection:
            events = referrals.get_events(connection, list(self.event_authors))
        for patient, authors in self.event_authors.items():
            assert {event.author for event in events[patient]} == authors
        policy = policies.get_active_policy(self.store)
        for patient in self.referred_patients.intersection(self._list_patient_ids()):
            assert (
                load_patient_history(self.store, policy, patient).recommendation.action == "refer"
            )

    @invariant()
    def check_visits_and_eyes_match_photographs(self):
        with self.store.read() as connection:
            eyes = connection.execute(
                sa.select(schema.eyes, schema.visits).outerjoin_from(schema.visits, schema.eyes)
            ).all()
        stored = {
            (row.visit_id, row.patient_id, row.acquisition_date, row.laterality) for row in eyes
        }
        results = (file.result for file in self._list_files() if file.result.patient_id)
        assert stored == {
            (result.visit_id, result.patient_id, result.acquisition_date, result.eye)
            for result in results
        }

    @invariant()
    def check_local_output_matches_store(self):
        if self.is_local:
            self._check_output_directory()

    def _check_output_directory(self):
        output_directory, stored = self.clinic.output_directory, self._list_files()
        rows = read_csv_rows(output_directory / "results.csv")
        assert [row["file"] for row in rows] == [file.path for file in stored]
        for row, file in zip(rows, stored, strict=True):
            result = file.result
            for name in ("status", "patient_id", "eye", "date", "cdr", "policy", "reviewed_by"):
                assert row[name] == str(to_result_row(result)[name] or "")
            if result.disc is not None:
                mask = encode_mask_png(
                    result.width_px, result.height_px, result.disc, result.cup_in_disc
                )
                assert (output_directory / row["mask"]).read_bytes() == mask
        image_paths = {
            path
            for name in ("masks", "overlays")
            for path in (output_directory / name).rglob("*.*")
        }
        assert image_paths == {
            output_directory / row[name]
            for row in rows
            for name in ("mask", "overlay")
            if row[name]
        }
        results = [file.result for file in stored if not file.duplicate_of]
        assert {
            (row["patient_id"], row["date"], row["eye"])
            for row in read_csv_rows(output_directory / "eyes.csv")
        } == {
            (result.patient_id, str(result.acquisition_date or ""), result.eye)
            for result in results
            if result.patient_id and result.status != "skipped"
        }
        for name, record in (("patients.csv", PatientSummary), ("eyes.csv", EyeSummary)):
            summaries = SummaryQuery(self.store, record, SummaryFilter()).iter_rows()
            for row, summary in zip(read_csv_rows(output_directory / name), summaries, strict=True):
                cells = {
                    key: "" if value is None else str(value)
                    for key, value in summary._asdict().items()
                }
                assert all(cells[key] == row[key] for key in row.keys() & cells), (row, cells)
        approved = [result for result in results if result.person and result.status == "measured"]
        assert len(list(output_directory.glob("labels/images/*"))) == len(approved)
        if (output_directory / ".opticdisc-dicom").exists():
            versions = {}
            for result in (x for x in results if x.study_uid and x.decision_id):
                if report := issue_report_data(self.store, result.photograph_id):
                    versions[result.photograph_id] = report.version
                else:
                    # Only an instance that is in a conflict, or was discarded, gets no report.
                    assert result.status in ("failed", "skipped")
            assert set(output_directory.glob("dicom/*/*")) == {
                output_directory / f"dicom/{id_}/{version.derive_uid(kind)}.dcm"
                for id_, version in versions.items()
                for kind in SOP_CLASSES
                if version.has_measurements or kind != "segmentation"
            }

    def _write_input(self, path, name):
        self.input_files[path] = name
        self.clinic.write_input(path, make_content(name))

    def _write_manifest(self):
        lines = [
            f"{path},{','.join(row)},Planted{row[0]}" for path, row in self.manifest_rows.items()
        ]
        return self.clinic.write_manifest(*lines) if lines else ()

    def _ingest_inputs(self, kill_after):
        options = self._write_manifest()

        def ingest_once():
            self.clinic.run_pipeline(*options) if self.is_local else self._submit_inputs()

        if kill_after is not None:
            with kill_after_operations(kill_after):
                ingest_once()
            self._check_after_kill()
        ingest_once()
        self._check_inputs()

    def _submit_inputs(self):
        manifest = self.clinic.root_directory / "manifest.csv" if self.manifest_rows else None
        directory_intake, resolver = open_input([self.clinic.input_directory], None, None, manifest)
        list(
            directory_intake.ingest_batches(
                Intake(self.store, Settings(), resolver), SUBMIT, LIVE, 2
            )
        )
        resume_pending_jobs(self.store)

    def _check_inputs(self):
        """Each file has a row, which matches the manifest except in corrected fields."""
        results = {file.file_id: file.result for file in self._list_files()}
        for path, name in self.input_files.items():
            path_hash = FileEntry(
                root_directory=str(self.clinic.input_directory), path=path
            ).path_hash
            with self.store.read() as connection:
                row = files.find_by_path_hash(connection, path_hash)
            if row is None:
                assert name == "empty" or self._may_be_erased(name)
                continue
            assert row.sha256 == compute_sha256(make_content(name))
            result = results[row.id]
            assert result.status != "pending"
            overridden_fields = {
                action.kind for action in self.user_actions if action.sha256 == row.sha256
            }
            if name.startswith("jpeg") and path in self.manifest_rows:
                for kind, value in zip(COLUMNS, self.manifest_rows[path], strict=True):
                    assert (
                        kind in overridden_fields
                        or str(to_result_row(result)[COLUMNS[kind]] or "") == value
                    )
        self._check_issuers()

    def _check_issuers(self):
        with self.store.read() as connection:
            issued = connection.execute(schema.patients.select().filter_by(issued_id="7")).all()
        for patient in (row for row in issued if row.issuer):
            assert self.patient_id_by_issuer.setdefault(patient.issuer, patient.id) == patient.id

    def _may_be_erased(self, name):
        same_uid = {"of A": "conflict", "conflict": "of A"}.get(name, name)
        return not self.erased_hashes.isdisjoint(
            compute_sha256(make_content(key)) for key in (name, same_uid)
        )

    def _run_command(self, kill_after, *arguments, allow_partial=False, repeat_error=None):
        """Run a command to completion, after one killed attempt if `kill_after` is set."""
        arguments = (*arguments, *["--run", self.clinic.output_directory] * self.is_local)
        if kill_after is None:
            return run_cli(*arguments)
        with kill_after_operations(kill_after):
            run_cli(*arguments)
        self._check_after_kill(check_actions=not allow_partial)
        try:
            return run_cli(*arguments)
        except OpticDiscError as error:
            if not (repeat_error and repeat_error in str(error)):
                raise
            return ""

    def _check_after_kill(self, *, check_actions=True):
        self._reopen_store()
        self.check_local_output_matches_store()
        self.check_visits_and_eyes_match_photographs()
        if check_actions:
            self.check_user_actions_persist()

    def _reopen_store(self):
        """Run a read-only command, which must bring the output directory up to date."""
        if self.is_local:
            self.clinic.run_command("policy", "list")

    def _export_and_check(self, *options):
        run_cli("export", "--out", self.clinic.output_directory, *options)
        self._check_output_directory()

    def _record_action(self, person, file, kind, value=""):
        self.user_actions.append(
            UserAction(person, file.file_id, self._get_file_hashes()[file.file_id], kind, value)
        )

    def _list_files(self):
        return local.list_file_results(self.store)

    def _list_patient_ids(self):
        return sorted({file.result.patient_id for file in self._list_files()} - {""})

    def _get_file_hashes(self):
        with self.store.read() as connection:
            return dict(connection.execute(sa.select(*schema.files.c["id", "sha256"])).all())

    def _dump_text_columns(self):
        with self.store.read() as connection:
            texts = [
                connection.execute(sa.select(*columns)).all()
                for sql_table in schema.metadata.tables.values()
                if (
                    columns := [
                        column for column in sql_table.c if isinstance(column.type, sa.Text)
                    ]
                )
            ]
        return repr(texts).encode()


def _pick_item(choices, choice_index):
    return choices[choice_index % len(choices)] if choices else None


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_any_command_sequence_preserves_invariants(database, request, monkeypatch):
    create_database = None
    if database == "postgres":
        server = request.getfixturevalue("postgres_server")
        server.start()
        create_database = server.create_database
        # The test runs the jobs itself, so nothing is published to a broker.
        monkeypatch.setattr("opticdisc.shared.broker.app.publish_jobs", lambda *_: None)
        monkeypatch.setattr("opticdisc.orchestrator.rerun.reprocess.is_run_store", lambda _: True)
    run_settings = settings(
        max_examples=int(os.environ.get("SEQUENCES", "3")),
        stateful_step_count=15,
        suppress_health_check=list(HealthCheck),
        # Shrinking would take many minutes.
        phases=[Phase.generate],
    )

    with use_cached_measurements():
        run_state_machine_as_test(
            lambda: CommandStateMachine(create_database, monkeypatch), settings=run_settings
        )
