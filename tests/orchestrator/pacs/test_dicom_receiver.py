"""C-ECHO and C-STORE, with dcmtk as the client."""

import socket
import subprocess
import time
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from pydicom import uid
from pynetdicom import AE

from opticdisc.orchestrator.pacs import receiver, storage
from opticdisc.orchestrator.service.pacs_tasks import PacsOptions, open_pacs_tasks
from opticdisc.shared.errors import OpticDiscError, StallError
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.images.dicom_pixels import TRANSFER_SYNTAXES
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import outbox, schema
from opticdisc.shared.store.database import open_store
from tests.helpers import dicom_files, photographs
from tests.helpers.dicom_peers import add_dicom_photograph, find_dcmtk_program, run_storescu
from tests.helpers.servers import find_free_port, wait_until


@pytest.fixture
def start_receiver(program, sqlite_url):
    """Start a receiver, and return its port and its store."""
    program("dcmconv")
    with ExitStack() as stack:

        def start(url=sqlite_url, settings=None, **options):
            store, port = stack.enter_context(open_store(url)), find_free_port()
            options = PacsOptions(dicom_port=port, **options)
            stack.enter_context(open_pacs_tasks(options, store, settings or Settings(), list))
            return port, store

        yield start


@pytest.fixture
def write_dicom(tmp_path):
    def write(dataset=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.dcm"
        path.write_bytes(dicom_files.to_bytes(dataset or dicom_files.make_dataset()))
        return path

    return write


def read_column(store, column):
    with store.read() as connection:
        return connection.scalars(sa.select(column)).all()


def test_c_echo_succeeds(start_receiver):
    port, _ = start_receiver()

    assert subprocess.run([find_dcmtk_program("echoscu"), "127.0.0.1", str(port)]).returncode == 0


@pytest.mark.parametrize(
    "option", ["--propose-implicit", "--propose-big", "--propose-jls-lossless"]
)
def test_photograph_is_stored_before_success_is_returned(start_receiver, write_dicom, option):
    port, store = start_receiver()
    dataset = dicom_files.make_dataset()
    path = write_dicom(dicom_files.compress_jpeg_ls(dataset) if "jls" in option else dataset)

    for _ in range(2):
        assert "Response (Success)" in run_storescu(port, option, path)[1]

    (data,) = read_column(store, schema.originals.c.data)
    assert (read_photograph(data).rgb == photographs.make_photograph()).all()
    assert read_column(store, schema.files.c.origin) == ["CAMERA"]
    assert read_column(store, schema.jobs.c.step) == ["prepare"]


def test_other_storage_classes_are_accepted_and_skipped(start_receiver, write_dicom):
    port, store = start_receiver()
    scan = dicom_files.make_dataset(SOPClassUID=uid.OphthalmicTomographyImageStorage)

    assert run_storescu(port, write_dicom(scan))[0] == 0
    assert read_column(store, schema.files.c.status) == ["skipped"]


def test_truncated_photograph_does_not_return_success(start_receiver, write_dicom):
    port, store = start_receiver()

    _, output = run_storescu(port, write_dicom(dicom_files.make_dataset(PixelData=b"\1" * 1000)))

    assert "CannotUnderstand" in output
    assert read_column(store, schema.files.c.status) == ["failed"]


def test_out_of_resources_is_returned_while_the_store_is_down(
    start_receiver, write_dicom, postgres_server, postgres_url
):
    port, store = start_receiver(postgres_url)
    postgres_server.stop()
    try:
        assert "OutOfResources" in run_storescu(port, write_dicom())[1]
    finally:
        postgres_server.start()

    assert "Response (Success)" in run_storescu(port, write_dicom())[1]
    assert len(read_column(store, schema.photographs.c.id)) == 1


def test_out_of_resources_is_returned_while_the_backlog_is_full(start_receiver, write_dicom):
    port, store = start_receiver(settings=Settings(backlog_limit_bytes=1000))

    assert (
        "OutOfResources"
        in run_storescu(port, write_dicom(), write_dicom(dicom_files.make_dataset(1)))[1]
    )
    assert len(read_column(store, schema.photographs.c.id)) == 1


def test_object_over_a_limit_fails_without_aborting_its_study(
    start_receiver, write_dicom, monkeypatch
):
    monkeypatch.setattr(storage, "MAX_FILE_BYTES", 100_000)
    port, store = start_receiver()
    small = photographs.make_photograph(0, 100)
    too_many_bytes = write_dicom(dicom_files.make_dataset(1))
    too_many_pixels = write_dicom(dicom_files.make_dataset(2, small, Rows=9000, Columns=9000))

    _, output = run_storescu(
        port, too_many_bytes, too_many_pixels, write_dicom(dicom_files.make_dataset(3, small))
    )

    assert output.count("Warning: ElementsDiscarded") == 2
    assert read_column(store, schema.files.c.status).count("failed") == 2
    assert len(read_column(store, schema.photographs.c.id)) == 1


def stall_within_pdu(port, stack):
    sender = AE()
    sender.add_requested_context(uid.SecondaryCaptureImageStorage)
    association = sender.associate("127.0.0.1", port)
    stack.callback(association.abort)
    association.dul.socket.socket.sendall(b"\x04\0\0\0\x10\0" + bytes(10))
    return association


def test_stalled_senders_time_out_and_rejections_are_reported(
    program, sqlite_url, write_dicom, monkeypatch
):
    program("dcmconv")
    monkeypatch.setattr(receiver, "MAX_ASSOCIATIONS", 1)
    port, path = find_free_port(), write_dicom()
    with ExitStack() as stack:
        store, options = stack.enter_context(open_store(sqlite_url)), PacsOptions(dicom_port=port)
        task, _ = stack.enter_context(
            open_pacs_tasks(options, store, Settings(stall_after_s=2), list)
        )
        stalled = stall_within_pdu(port, stack)

        assert "Local Limit Exceeded" in run_storescu(port, path)[1]
        task.run_once()
        wait_until(lambda: not stalled.is_established)
        with pytest.raises(StallError, match="associations were taken"):
            wait_until(task.run_once, timeout_s=3)

        wait_until(lambda: "Response (Success)" in run_storescu(port, path)[1])
        task.run_once()


def test_stalled_sender_does_not_block_shutdown(sqlite_url):
    port = find_free_port()
    with ExitStack() as senders, open_store(sqlite_url) as store:
        with open_pacs_tasks(PacsOptions(dicom_port=port), store, Settings(), list):
            stalled = stall_within_pdu(port, senders)
            time.sleep(0.1)
            stalled_at_s = time.monotonic()

        assert time.monotonic() - stalled_at_s < Settings().stall_after_s / 2
        wait_until(lambda: not stalled.is_established)


@pytest.mark.parametrize(
    ("allowed", "is_accepted"),
    [("CAMERA", True), ("CAMERA@127.0.0.0/8", True), ("OTHER", False), ("CAMERA@127.0.0.2", False)],
)
def test_only_allowed_callers_are_accepted(start_receiver, write_dicom, allowed, is_accepted):
    port, store = start_receiver(allow=[allowed])

    _, output = run_storescu(port, write_dicom())

    assert ("Calling AE Title Not Recognized" in output) != is_accepted
    assert len(read_column(store, schema.files.c.id)) == is_accepted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dicom_host": "0.0.0.0"}, "needs a list of allowed callers"),
        ({"allow": ["PACS@somewhere"]}, "is no caller"),
        ({"ae_title": "A" * 17}, "is no AE title"),
        ({"send_to": ["localhost:104"]}, "is no destination"),
        ({"send_to": ["A@localhost:1", "A@localhost:2"]}, "one AE title"),
        ({"tls_certificate": "missing.pem"}, "TLS files cannot be used"),
        ({"tls_key": "key.pem"}, "needs its certificate"),
    ],
)
def test_invalid_option_is_rejected_before_listening(start_receiver, options, message):
    with pytest.raises(OpticDiscError, match=message):
        start_receiver(**options)


@pytest.fixture(scope="module")
def certificates(program, tmp_path_factory):
    """Two self-signed certificates for 127.0.0.1, each as (key, certificate)."""
    directory, paths = tmp_path_factory.mktemp("tls"), {}
    for name in ("clinic", "untrusted"):
        key, certificate = paths[name] = directory / f"{name}.key", directory / f"{name}.pem"
        command = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name}"
        arguments = [
            *command.split(),
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-keyout",
            key,
            "-out",
            certificate,
        ]
        subprocess.run([program("openssl"), *arguments], check=True, capture_output=True)
    return paths


def test_tls_accepts_only_a_caller_with_a_trusted_certificate(
    start_receiver, write_dicom, certificates
):
    key, certificate = certificates["clinic"]
    port, store = start_receiver(
        tls_certificate=certificate, tls_key=key, tls_authority=certificate
    )
    trust_options = ("--add-cert-file", certificate)

    assert run_storescu(port, write_dicom())[0] != 0
    assert (
        run_storescu(
            port, "--enable-tls", *certificates["untrusted"], *trust_options, write_dicom()
        )[0]
        != 0
    )
    assert read_column(store, schema.files.c.id) == []
    # A health check that connects and sends nothing must not block other callers.
    with socket.create_connection(("127.0.0.1", port)):
        assert (
            run_storescu(port, "--enable-tls", key, certificate, *trust_options, write_dicom())[0]
            == 0
        )
    assert len(read_column(store, schema.files.c.id)) == 1


@pytest.mark.parametrize(("trusted", "object_count"), [("clinic", 3), ("untrusted", 0)])
def test_results_are_sent_by_tls_only_to_a_trusted_destination(
    start_receiver, certificates, tmp_path, trusted, object_count
):
    key, certificate = certificates["clinic"]
    port, receiver_store = start_receiver(tls_certificate=certificate, tls_key=key)
    options = PacsOptions(
        send_to=[f"tls://PACS@127.0.0.1:{port}"], tls_authority=certificates[trusted][1]
    )

    with open_store(f"sqlite:///{tmp_path}/sender.db") as store:
        add_dicom_photograph(store)
        with open_pacs_tasks(options, store, Settings(), list) as (delivery,):
            delivery.run_once()

        assert outbox.count_deliveries(store)[0].waiting == (object_count == 0)
    assert read_column(receiver_store, schema.files.c.status) == ["skipped"] * object_count


def test_supported_transfer_syntax_is_preferred_to_the_senders_first(start_receiver):
    port, _ = start_receiver()
    sender = AE()
    sender.add_requested_context(
        uid.OphthalmicPhotography8BitImageStorage, [uid.JPEG2000MC, uid.ExplicitVRLittleEndian]
    )
    sender.add_requested_context(uid.VideoPhotographicImageStorage, [uid.MPEG2MPML])

    association = sender.associate("127.0.0.1", port)
    accepted = [context.transfer_syntax for context in association.accepted_contexts]
    association.release()

    assert accepted == [[uid.ExplicitVRLittleEndian], [uid.MPEG2MPML]]


def test_photograph_class_is_rejected_in_a_syntax_that_is_not_decoded(start_receiver):
    port, _ = start_receiver()
    sender = AE()
    for syntax in (uid.JPEG2000MC, *TRANSFER_SYNTAXES):
        sender.add_requested_context(uid.OphthalmicPhotography8BitImageStorage, syntax)

    association = sender.associate("127.0.0.1", port)
    association.release()

    assert [context.status for context in association.rejected_contexts] == [
        "Transfer Syntax(es) Not Supported"
    ]
    accepted = [context.transfer_syntax[0] for context in association.accepted_contexts]
    assert accepted == list(TRANSFER_SYNTAXES)


def test_private_photograph_in_a_syntax_that_is_not_decoded_is_not_confirmed(
    start_receiver, write_dicom
):
    port, _ = start_receiver()
    dataset = dicom_files.make_dataset(SOPClassUID=dicom_files.make_uid("private class"))
    path = write_dicom(dicom_files.encapsulate_frame(dataset, bytes(64), uid.JPEG2000MC, "RGB"))
    sender = AE()
    sender.add_requested_context(dataset.SOPClassUID, uid.JPEG2000MC)

    association = sender.associate("127.0.0.1", port)
    response = association.send_c_store(path)
    association.release()

    assert response.Status == 0xC000
