"""The C-STORE handler, shared by the receiver and by C-GET."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from pydicom import DataElement, Dataset, FileMetaDataset, config
from pydicom.datadict import dictionary_VR

from opticdisc.orchestrator.intake.incoming import DICOM, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.shared.broker.steps import Step
from opticdisc.shared.domain.statuses import FAILED
from opticdisc.shared.errors import NotAPhotographError, TooLargeError
from opticdisc.shared.images.dicom_content import check_is_photograph
from opticdisc.shared.images.dicom_pixels import TRANSFER_SYNTAXES
from opticdisc.shared.images.formats import MAX_FILE_BYTES, TOO_LARGE_MESSAGE
from opticdisc.shared.images.header_reader import read_header

# PS3.4 B.2.3. Senders retry after the first, and not after the last.
OUT_OF_RESOURCES, SUCCESS, _CANNOT_UNDERSTAND = 0xA700, 0x0000, 0xC000
# A warning, after which a sender continues with the rest of the study.
_ELEMENTS_DISCARDED = 0xB006


def build_dataset(attributes: Mapping[str, str]) -> Dataset:
    """Skip validation: a peer's invalid value must be sent back as it is, with no warning."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        vr = dictionary_VR(keyword)
        dataset.add(DataElement(keyword, vr, value, validation_mode=config.IGNORE))
    return dataset


def may_be_photograph(**attributes: str) -> bool:
    """Return False if intake skips every object that has these attributes."""
    dataset = build_dataset(attributes)
    dataset.file_meta, dataset.Rows = FileMetaDataset(), 1
    try:
        check_is_photograph(dataset)
    except NotAPhotographError:
        return False
    return True


def to_file_name(sop_instance_uid: str) -> str:
    """Return the name of a received object. A header's text must not look like a path."""
    return re.sub(r"[^\d.]|\.(?=\.)", "_", sop_instance_uid) + ".dcm"


class ObjectStorage:
    def __init__(self, intake: Intake, publish_steps: Callable[[Sequence[Step]], object]) -> None:
        self.intake, self._publish_steps = intake, publish_steps
        self._discarded_bytes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def discard_if_too_large(self, event: Any) -> None:
        """Handle EVT_DATA_RECV. pynetdicom would buffer a whole object, however large."""
        message = event.assoc.dimse.message
        if message and (buffered_bytes := message.data_set.tell()) > MAX_FILE_BYTES:
            discarded_bytes = self._discarded_bytes.get(event.assoc, 0)
            self._discarded_bytes[event.assoc] = discarded_bytes + buffered_bytes
            message.data_set.seek(0)
            message.data_set.truncate()

    def read_object(self, event: Any) -> IncomingFile:
        """Call once for each EVT_C_STORE, even if the object is then rejected."""
        incoming_file = IncomingFile.from_bytes(
            event.encoded_dataset(),
            source=DICOM,
            origin=event.assoc.remote["ae_title"],
            path=to_file_name(event.request.AffectedSOPInstanceUID),
        )
        if discarded_bytes := self._discarded_bytes.pop(event.assoc, 0):
            size_bytes = incoming_file.size_bytes + discarded_bytes
            return replace(
                incoming_file, data=b"", size_bytes=size_bytes, read_error=TOO_LARGE_MESSAGE
            )
        return incoming_file

    def store_object(self, incoming_file: IncomingFile, transfer_syntax: str, priority: int) -> int:
        """Return the C-STORE status, which is success only once the object is committed."""
        (result,) = self.intake.ingest_files([incoming_file], priority)
        self._publish_steps(result.steps)
        # A private class is negotiated in any syntax, since it rarely holds a photograph.
        if result.photograph_id and transfer_syntax not in TRANSFER_SYNTAXES:
            return _CANNOT_UNDERSTAND
        if result.status != FAILED:
            return SUCCESS
        return _ELEMENTS_DISCARDED if _is_too_large(incoming_file) else _CANNOT_UNDERSTAND


def _is_too_large(incoming_file: IncomingFile) -> bool:
    try:
        read_header(incoming_file.data)
    except Exception as error:
        # A received object has a fault only if its bytes were discarded for exceeding the limit.
        return bool(incoming_file.read_error) or isinstance(error, TooLargeError)
    return False
