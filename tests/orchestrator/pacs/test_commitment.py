"""Storage commitment, with pynetdicom as the requester."""

from contextlib import contextmanager

import pytest
from pydicom import Dataset, uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance

from opticdisc.orchestrator.service.pacs_tasks import PacsOptions
from opticdisc.shared.errors import StallError
from opticdisc.shared.store.database import open_store
from tests.helpers.dicom_files import make_uid
from tests.helpers.dicom_peers import add_dicom_photograph, run_pacs_tasks
from tests.helpers.servers import find_free_port, wait_until

PHOTOGRAPH_CLASS = uid.OphthalmicPhotography8BitImageStorage


class Requester:
    def __init__(self):
        self.reports, self.port, self.ae = [], find_free_port(), AE("CAMERA")
        self.ae.add_requested_context(StorageCommitmentPushModel)
        self.ae.add_supported_context(StorageCommitmentPushModel, scu_role=False, scp_role=True)
        self.handlers = [(evt.EVT_N_EVENT_REPORT, self.record_report)]

    def record_report(self, event):
        self.reports.append((event.event_type, event.event_information))
        return 0, None

    @contextmanager
    def request_commitment(self, references, action_type=1):
        """Yield the status while the association is open. `references` are (class, seed) pairs."""
        request = Dataset()
        request.TransactionUID, request.ReferencedSOPSequence = "1.2.3", []
        for sop_class, seed in references:
            item = Dataset()
            item.ReferencedSOPClassUID = sop_class
            item.ReferencedSOPInstanceUID = make_uid("image", seed)
            request.ReferencedSOPSequence.append(item)
        association = self.ae.associate("127.0.0.1", self.port, evt_handlers=self.handlers)
        response, _ = association.send_n_action(
            request, action_type, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
        yield response.Status
        association.release()


@pytest.fixture
def requester():
    requester = Requester()
    yield requester
    requester.ae.shutdown()


def test_only_stored_photographs_are_committed(store, requester):
    add_dicom_photograph(store, 0)
    add_dicom_photograph(store, 1, status="failed")
    references = [(PHOTOGRAPH_CLASS, seed) for seed in range(3)] + [(uid.CTImageStorage, 0)]

    with (
        run_pacs_tasks(
            PacsOptions(dicom_port=requester.port), store, background="storage commitment"
        ),
        requester.request_commitment(references) as status,
    ):
        ((event_type, report),) = wait_until(lambda: requester.reports)

    assert (status, event_type, report.TransactionUID) == (0, 2, "1.2.3")
    committed = [item.ReferencedSOPInstanceUID for item in report.ReferencedSOPSequence]
    assert committed == [make_uid("image", 0)]
    assert [item.FailureReason for item in report.FailedSOPSequence] == [0x0110, 0x0112, 0x0119]


def test_report_is_retried_until_the_requester_listens(sqlite_url, requester):
    port = find_free_port()
    options = PacsOptions(dicom_port=requester.port, commit_to=[f"CAMERA@127.0.0.1:{port}"])
    with open_store(sqlite_url) as store, run_pacs_tasks(options, store) as tasks:
        add_dicom_photograph(store)
        with requester.request_commitment([(PHOTOGRAPH_CLASS, 0)]):
            pass
        with pytest.raises(StallError, match="CAMERA is unavailable"):
            wait_until(tasks["storage commitment"].run_once)

        requester.ae.start_server(("127.0.0.1", port), block=False, evt_handlers=requester.handlers)
        for _ in range(2):
            tasks["storage commitment"].run_once()

    assert [event_type for event_type, _ in requester.reports] == [1]


def test_invalid_request_is_rejected_and_unknown_address_is_reported(sqlite_url, requester):
    options, references = PacsOptions(dicom_port=requester.port), [(PHOTOGRAPH_CLASS, 0)]
    with open_store(sqlite_url) as store, run_pacs_tasks(options, store) as tasks:
        for arguments, expected in (([[]], 0x0115), ([references, 2], 0x0123), ([references], 0)):
            with requester.request_commitment(*arguments) as status:
                assert status == expected

        with pytest.raises(StallError, match="--commit-to CAMERA@HOST:PORT"):
            wait_until(tasks["storage commitment"].run_once)
