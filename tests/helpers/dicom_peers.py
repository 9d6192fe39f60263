"""Real DICOM peers on loopback, and factories for stored decisions."""

import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pydicom

from opticdisc.orchestrator.service.pacs_tasks import open_pacs_tasks
from opticdisc.shared.domain.statuses import MEASURED
from opticdisc.shared.images.header_reader import read_header
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import decisions, result_reader
from tests.helpers import dicom_files, factories
from tests.helpers.servers import find_program


def find_dcmtk_program(name):
    """pynetdicom installs programs of the same names, so locate dcmtk by its `dcmconv`."""
    return Path(find_program("dcmconv")).with_name(name)


class StoreScp(socketserver.TCPServer):
    """dcmtk's storescp. It would listen on every interface, so it runs in inetd mode."""

    allow_reuse_address = True

    def __init__(self, directory, *options, port=0):
        self.directory = Path(directory)
        self.directory.mkdir(exist_ok=True)
        self.command = [find_dcmtk_program("storescp"), "--inetd", "-od", self.directory, *options]
        super().__init__(("127.0.0.1", port), socketserver.BaseRequestHandler)
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request, client_address):
        subprocess.run(self.command, stdin=request, stdout=request, check=False)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def read_received_datasets(self, modality=None):
        """Return the objects in the order of their versions."""
        datasets = [pydicom.dcmread(path) for path in self.directory.iterdir()]
        matching = [dataset for dataset in datasets if modality in (None, dataset.Modality)]
        return sorted(matching, key=lambda dataset: dataset.InstanceNumber)


def run_storescu(port, *arguments, title="CAMERA"):
    """Return dcmtk's exit code and output."""
    command = [find_dcmtk_program("storescu"), "-v", "-R", "-aet", title, "127.0.0.1", str(port)]
    process = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=120)
    return process.returncode, process.stdout + process.stderr


def get_validation_errors(path):
    stderr = subprocess.run([find_program("dciodvfy"), path], capture_output=True).stderr
    return [line for line in stderr.decode(errors="replace").splitlines() if "Error" in line]


def get_content_items(report):
    """Return a report's content items by the code meaning of their concept names."""
    items = {}
    for element in report.iterall():
        for item in element.value if element.keyword == "ContentSequence" else ():
            if "ConceptNameCodeSequence" in item:
                items.setdefault(item.ConceptNameCodeSequence[0].CodeMeaning, []).append(item)
    return items


def get_reported_cdr(report):
    (item,) = get_content_items(report)["Cup to disc ratio vertical"]
    if item.ValueType == "NUM":
        return float(item.MeasuredValueSequence[0].NumericValue)
    return item.ConceptCodeSequence[0].CodeMeaning


def add_dicom_photograph(store, seed=0, status=MEASURED, **attributes):
    """Return the id of a photograph with a CDR of 0.5, regardless of the models' output."""
    header = read_header(dicom_files.make_jpeg_dicom(seed, **attributes))
    (photograph_id,) = factories.add_photographs(store, 1, first_seed=seed, **vars(header))
    add_decision(store, photograph_id, status=status, cdr=0.5, cdr_low=0.4, cdr_high=0.6)
    return photograph_id


def add_decision(store, photograph_id, **changes):
    """Add a copy of the current decision with `changes` applied, as `fuse` or a grader would."""
    with store.write() as connection:
        current = result_reader.get_results(connection, [photograph_id])[photograph_id]
        decision = replace(current, **changes)
        assert decisions.replace_decision(connection, decision, expected_id=current.decision_id)


@contextmanager
def run_pacs_tasks(options, store, settings=None, *, background=None):
    """Yield the tasks by name. The one named `background` runs in a thread."""
    with open_pacs_tasks(options, store, settings or Settings(), list) as tasks:
        tasks_by_name, stop = {task.name: task for task in tasks}, threading.Event()
        with ThreadPoolExecutor() as executor:
            if background:
                executor.submit(tasks_by_name[background].run_forever, stop)
            try:
                yield tasks_by_name
            finally:
                stop.set()
