"""A private Orthanc. Its DICOM port listens on every interface, so it needs a network namespace."""

import json
import urllib.request

import psutil

from opticdisc.orchestrator.addresses import is_listening
from tests.helpers.servers import LOOPBACK, Server, find_free_port, find_program, wait_until


class Orthanc(Server):
    """`port` is its DICOM port. It knows one node: OPTICDISC on `peer_port`."""

    def __init__(self, **configuration):
        if set(psutil.net_if_addrs()) - {"lo"}:
            raise RuntimeError("Orthanc may run only in a network namespace with only loopback")
        super().__init__(LOOPBACK)
        self.http_port, self.peer_port = find_free_port(), find_free_port()
        self.node = f"ORTHANC@{LOOPBACK}:{self.port}"
        defaults = {
            "DicomPort": self.port,
            "HttpPort": self.http_port,
            "DicomModalities": {"opticdisc": ["OPTICDISC", LOOPBACK, self.peer_port]},
            "OverwriteInstances": True,
            "SyncStorageArea": False,
        }
        (self.directory / "orthanc.json").write_text(json.dumps(defaults | configuration))

    def build_command(self):
        return [find_program("Orthanc"), "orthanc.json"]

    def is_ready(self):
        return is_listening(self.http_port) and is_listening(self.port)

    def call_api(self, path, body=None, method=None):
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        request = urllib.request.Request(
            f"http://{LOOPBACK}:{self.http_port}{path}", data, method=method
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=60) as response:
            return json.load(response)

    def forward_objects(self, *resource_ids):
        """Send by C-STORE, and return the storage commitment report."""
        body = {"Resources": resource_ids, "StorageCommitment": True}
        response = self.call_api("/modalities/opticdisc/store", body)
        path = f"/storage-commitment/{response['StorageCommitmentTransactionUID']}"
        wait_until(lambda: self.call_api(path)["Status"] != "Pending", description="the report")
        return self.call_api(path)

    def list_patient_ids(self):
        return sorted(x["MainDicomTags"]["PatientID"] for x in self.call_api("/patients?expand"))
