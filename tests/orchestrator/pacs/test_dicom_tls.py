"""Both ends of a DICOM association report a defective TLS certificate."""

import re
from contextlib import ExitStack

import pytest

from opticdisc.orchestrator.service.pacs_tasks import PacsOptions, open_pacs_tasks
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue
from opticdisc.shared.store.database import open_store
from tests.helpers import dicom_files
from tests.helpers.certificates import create_credentials
from tests.helpers.dicom_peers import add_dicom_photograph, run_storescu
from tests.helpers.servers import find_free_port, wait_until

UNKNOWN_AUTHORITY = "(issuer certificate|self-signed).*--tls-authority"


@pytest.fixture
def start_receiver(program, sqlite_url):
    program("openssl")
    with ExitStack() as stack:

        def start_server(credentials, **options):
            store, port = stack.enter_context(open_store(sqlite_url)), find_free_port()
            key, certificate, _ = credentials
            options = PacsOptions(
                dicom_port=port, tls_key=key, tls_certificate=certificate, **options
            )
            stack.enter_context(open_pacs_tasks(options, store, Settings(), list))
            return port

        yield start_server


def deliver_result(directory, port, **options):
    """Return the failure that `status` reports, or None if the result is delivered."""
    options = PacsOptions(send_to=[f"tls://PACS@127.0.0.1:{port}"], **options)
    with open_store(f"sqlite:///{directory}/sender.db") as store:
        add_dicom_photograph(store)
        with open_pacs_tasks(options, store, Settings(), list) as (delivery,):
            delivery.run_once()
        with store.read() as connection:
            undelivered = job_queue.get_undelivered(connection)
    return undelivered["PACS"].failure if undelivered else None


def wait_for_receiver_log(caplog, pattern):
    def find_record():
        records = (record for record in caplog.records if record.name.endswith("receiver"))
        return next((record for record in records if re.search(pattern, record.getMessage())), None)

    assert wait_until(find_record).address == "127.0.0.1"


@pytest.mark.parametrize(
    ("defect", "pattern"),
    [
        ("expired", "certificate has expired.*renew it"),
        ("unknown authority", UNKNOWN_AUTHORITY),
        ("wrong host", "not valid for '127.0.0.1'.*subjectAltName"),
    ],
)
def test_defect_of_a_destinations_certificate_is_reported(
    start_receiver, tmp_path, caplog, defect, pattern
):
    credentials = create_credentials(tmp_path, defect)
    port = start_receiver(credentials)

    assert re.search(pattern, deliver_result(tmp_path, port, tls_authority=credentials.authority))
    wait_for_receiver_log(caplog, "it rejects our TLS certificate")


def test_dicom_accepts_an_authority_without_key_usage(start_receiver, tmp_path):
    credentials = create_credentials(tmp_path, "no key usage")
    port = start_receiver(credentials)

    assert deliver_result(tmp_path, port, tls_authority=credentials.authority) is None


def test_destination_that_requires_our_certificate_is_reported(start_receiver, tmp_path, caplog):
    credentials = create_credentials(tmp_path)
    port = start_receiver(credentials, tls_authority=credentials.authority)

    failure = deliver_result(tmp_path, port, tls_authority=credentials.authority)

    assert "requires a TLS certificate from us; give one with --tls-certificate" in failure
    wait_for_receiver_log(caplog, "it presents no TLS certificate")


def test_closed_port_is_not_reported_as_a_certificate_defect(tmp_path):
    assert "does not answer" in deliver_result(tmp_path, find_free_port())


@pytest.mark.parametrize(
    ("defect", "pattern"),
    [("expired", "certificate has expired"), ("unknown authority", UNKNOWN_AUTHORITY)],
)
def test_defect_of_a_callers_certificate_is_logged(
    start_receiver, program, tmp_path, caplog, defect, pattern
):
    program("dcmconv")
    server = create_credentials(tmp_path / "server")
    caller = create_credentials(tmp_path / "caller", defect)
    port = start_receiver(server, tls_authority=caller.authority)
    path = tmp_path / "1.dcm"
    path.write_bytes(dicom_files.make_jpeg_dicom(0))
    tls_options = ("--enable-tls", caller.key, caller.certificate)

    assert run_storescu(port, *tls_options, "--add-cert-file", server.authority, path)[0] != 0
    wait_for_receiver_log(caplog, pattern)
