"""`pull` and --pull-from, against an archive on loopback that can fail."""

import fnmatch
from datetime import date

import pytest
from pynetdicom import AE, evt, sop_class

from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.pacs import prefetch, query
from opticdisc.orchestrator.pacs.client import Client
from opticdisc.orchestrator.pacs.peers import Destination, TlsConfig
from opticdisc.orchestrator.pacs.query import StudyFilter
from opticdisc.orchestrator.pacs.retrieval import RetrievalCounts, Retriever
from opticdisc.orchestrator.pacs.storage import ObjectStorage
from opticdisc.orchestrator.review import erasure
from opticdisc.orchestrator.service.pacs_tasks import PacsOptions
from opticdisc.shared.errors import OpticDiscError, StallError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue, schema
from opticdisc.shared.store.database import open_store
from opticdisc.shared.store.erasure import erase_patient_data
from tests.helpers import dicom_files, photographs
from tests.helpers.dicom_peers import run_pacs_tasks
from tests.helpers.local import ingest_contents, list_file_results, run_cli
from tests.helpers.servers import find_free_port

UNIQUE_KEYS = {
    "STUDY": "StudyInstanceUID",
    "SERIES": "SeriesInstanceUID",
    "IMAGE": "SOPInstanceUID",
}


class Archive:
    """A Study Root SCP. Like many, it ignores the case of a Patient ID."""

    def __init__(self):
        self.datasets, self.offline, self.sent_uids = [], [], []
        self.match_limit = self.move_port = None
        self.ae = AE("PACS")
        self.ae.add_supported_context(sop_class.StudyRootQueryRetrieveInformationModelFind)
        self.ae.add_supported_context(sop_class.StudyRootQueryRetrieveInformationModelMove)
        photograph_class = sop_class.OphthalmicPhotography8BitImageStorage
        self.ae.add_supported_context(photograph_class, scu_role=False, scp_role=True)
        self.ae.add_requested_context(photograph_class, "1.2.840.10008.1.2.1")

    def start_server(self, *, has_get=True):
        if has_get:
            self.ae.add_supported_context(sop_class.StudyRootQueryRetrieveInformationModelGet)
        handlers = [
            (evt.EVT_C_FIND, self.handle_find),
            (evt.EVT_C_GET, self.handle_get),
            (evt.EVT_C_MOVE, self.handle_move),
        ]
        server = self.ae.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
        self.node = f"PACS@127.0.0.1:{server.server_address[1]}"
        self.client = Client(Destination.parse(self.node), "OPTICDISC", TlsConfig())

    def add_photograph(self, seed, **attributes):
        rgb = photographs.make_photograph(0, 100)
        self.datasets.append(dicom_files.make_dataset(seed, rgb, **attributes))
        return self.datasets[-1]

    def handle_find(self, event):
        keys = event.identifier
        since, _, until = keys.get("StudyDate", "").partition("-")
        matches = {
            dataset.get(UNIQUE_KEYS[keys.QueryRetrieveLevel]): dataset
            for dataset in self.datasets
            if fnmatch.fnmatch(dataset.PatientID.upper(), keys.get("PatientID", "").upper() or "*")
            and since <= dataset.StudyDate <= (until or "9")
            and all(keys.get(key, "") in ("", dataset.get(key)) for key in UNIQUE_KEYS.values())
        }
        for dataset in list(matches.values())[: self.match_limit]:
            yield 0xFF00, type(keys)({x.tag: dataset.get(x.tag, x) for x in keys})

    def handle_get(self, event):
        matches = [x for x in self.datasets if x.SOPInstanceUID in event.identifier.SOPInstanceUID]
        yield len(matches)
        for dataset in matches:
            if dataset in self.offline:
                yield 0xA702, None
            self.sent_uids.append(dataset.SOPInstanceUID)
            yield 0xFF00, dataset

    def handle_move(self, event):
        yield ("127.0.0.1", self.move_port) if self.move_port else (None, None)
        yield from self.handle_get(event)


@pytest.fixture
def archive():
    archive = Archive()
    yield archive
    archive.ae.shutdown()


@pytest.fixture
def sqlite_store(sqlite_url):
    with open_store(sqlite_url) as store:
        yield store


def retrieve_all(archive, store, settings=None, wait_for_capacity=None):
    storage, counts = ObjectStorage(Intake(store, settings or Settings()), list), RetrievalCounts()
    retriever = Retriever(archive.client, storage, wait_for_capacity, can_move=False)
    for study in query.find_studies(archive.client, StudyFilter()).studies:
        retriever.retrieve_study(study, counts)
    return counts


def test_pull_continues_after_a_failed_study_and_retries_only_that(archive, sqlite_url, broker_url):
    archive.offline.append(archive.add_photograph(0))
    archive.add_photograph(1, StudyDate="20200101")
    archive.add_photograph(2, Modality="OPT")
    archive.start_server()
    environment = {"OPTICDISC_DATABASE_URL": sqlite_url, "OPTICDISC_BROKER_URL": broker_url}

    with pytest.raises(OpticDiscError, match="1 because it answered a C-GET with status A702"):
        run_cli("pull", "--from", archive.node, **environment)
    archive.offline.clear()
    output = run_cli("pull", "--from", archive.node, **environment)

    assert "Retrieved 1 photograph; 1 known already." in output
    assert archive.sent_uids == [dicom_files.make_uid("image", seed) for seed in (1, 0)]


def test_retrieval_stays_within_the_backlog_limit(archive, sqlite_store):
    for seed in range(5):
        archive.add_photograph(seed, StudyInstanceUID="1.2", SeriesInstanceUID="1.3")
    archive.start_server()
    backlog_counts = []

    def drain_backlog():
        backlog_counts.append(job_queue.get_backlog(sqlite_store).photograph_count)
        with sqlite_store.write() as connection:
            connection.execute(schema.jobs.delete())

    settings = Settings(backlog_limit_photographs=2)
    counts = retrieve_all(archive, sqlite_store, settings, drain_backlog)

    assert (counts.retrieved, backlog_counts) == (5, [2, 2])


def test_corrected_patient_is_retrieved_again_and_erased_patient_is_not(archive, store):
    corrected, _ = archive.add_photograph(0), archive.add_photograph(1)
    archive.start_server()
    retrieve_all(archive, store)
    corrected.PatientID = "P9"
    erase_patient_data(store, erasure.plan_patient_erasure(store, "P0001").selection)

    assert retrieve_all(archive, store) == RetrievalCounts(retrieved=1, known=1)
    assert archive.sent_uids[2:] == [corrected.SOPInstanceUID]


@pytest.mark.parametrize(("patient_id", "expected_count"), [("a1", 1), ("a*", 0)])
def test_patient_id_and_issuer_match_exactly(archive, patient_id, expected_count):
    for seed, (stored_id, issuer) in enumerate([("a1", "N"), ("A1", "N"), ("a1", "S")]):
        archive.add_photograph(seed, PatientID=stored_id, IssuerOfPatientID=issuer)
    archive.start_server()

    found = query.find_studies(archive.client, StudyFilter(patient_id=patient_id, issuer="N"))

    assert len(found.studies) == expected_count


@pytest.mark.parametrize(("day_count", "expected"), [(6, (12, True)), (1, (11, False))])
def test_truncated_response_is_split_by_date(archive, day_count, expected):
    for seed in range(11):
        archive.add_photograph(seed, StudyDate=f"2020010{seed % day_count + 1}")
    archive.add_photograph(11, StudyDate="20100101")
    archive.match_limit = 10
    archive.start_server()

    found = query.find_studies(archive.client, StudyFilter())

    assert (len(found.studies), found.is_complete) == expected
    assert found.studies[-1].study_date == date(2010, 1, 1)


def test_service_retrieves_earlier_visits_by_c_move_and_retries(archive, sqlite_store, monkeypatch):
    monkeypatch.setattr(prefetch, "_MIN_RETRY_DELAY_S", 0)
    archive.offline.append(archive.add_photograph(0, PatientID="P1", StudyDate="20200101"))
    archive.add_photograph(1, PatientID="P2", StudyDate="20200101")
    ingest_contents(sqlite_store, dicom_files.to_bytes(archive.add_photograph(2, PatientID="P1")))
    archive.start_server(has_get=False)
    options = PacsOptions(dicom_port=find_free_port(), pull_from=[archive.node])

    with run_pacs_tasks(options, sqlite_store) as tasks:
        with pytest.raises(StallError, match="does not know the C-MOVE destination OPTICDISC"):
            tasks["pull from PACS"].run_once()
        archive.move_port = options.dicom_port
        with pytest.raises(StallError, match="C-MOVE with status A702"):
            tasks["pull from PACS"].run_once()
        archive.offline.clear()
        tasks["pull from PACS"].run_once()

    assert archive.sent_uids == [dicom_files.make_uid("image", 0)]
    assert [file.result.patient_id for file in list_file_results(sqlite_store)] == ["P1", "P1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "PACS is unavailable: it does not answer"),
        (["--patient", " "], "1 to 64 characters"),
        (["--since", "2024-01-02", "--until", "2024-01-01"], "is after --until"),
    ],
)
def test_pull_names_the_cause_of_an_error(options, message):
    with pytest.raises(OpticDiscError, match=message):
        run_cli("pull", "--from", f"PACS@127.0.0.1:{find_free_port()}", *options)
