"""Opening a DICOM file within time and memory limits, and checking that it is complete."""

import logging
import warnings
import zlib
from typing import Any

from pydicom import Dataset, FileMetaDataset, filereader, uid

from opticdisc.shared.errors import RejectedFileError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.images import containers, dicom_content, dicom_encoding, formats
from opticdisc.shared.images.dicom_header import to_header

# pydicom's warnings quote invalid values, which can be patient names.
warnings.filterwarnings("ignore", module="pydicom")
logging.getLogger("pydicom").propagate = False

_STUDY_UID = 0x0020000D
_PIXEL_DATA = 0x7FE00010
_PIXEL_DATA_AS_BYTES = (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10")
# No attribute that is used is longer than a palette, and pydicom parses long values slowly.
_MAX_VALUE_BYTES = 2**17


def open_photograph(data: bytes) -> Dataset:
    """Return the data set of a complete colour photograph, or raise RejectedFileError."""
    dataset = _open_dataset(data)
    try:
        with formats.translate_errors("DICOM"):
            dicom_encoding.reconcile_encoding(dataset)
            dicom_content.check_is_photograph(dataset)
            _check_complete(dataset, len(data))
    except RejectedFileError as error:
        error.header = to_header(dataset)
        raise
    return dataset


def read_identifiers(data: bytes) -> Header:
    """Parse `data`, which may be only the start of a file, as far as the study's UID."""
    with formats.translate_errors("DICOM"):
        return to_header(_read_dataset(data, lambda tag, *_: not 0 < tag <= _STUDY_UID))


def _open_dataset(data: bytes) -> Dataset:
    if data.endswith(bytes(64)) and not any(tag in data for tag in _PIXEL_DATA_AS_BYTES):
        # The file is truncated within the header, which may still identify the patient.
        data = data.rstrip(b"\0") + bytes(8)
    with formats.translate_errors("DICOM"):
        try:
            # pydicom discards the whole data set if encapsulated pixel data has no delimiter.
            dataset = _read_dataset(data, _is_padding) or _read_dataset(data, _is_pixel_data)
        except OverflowError:
            # A DICOMDIR or a scan of many frames has a very long header, and is not damaged.
            dicom_content.check_is_photograph(_read_dataset(data, lambda *_: True))
            raise
        for element in list(dataset.values()):
            if element.tag != _PIXEL_DATA and getattr(element, "length", 0) > _MAX_VALUE_BYTES:
                del dataset[element.tag]
        if not dataset.file_meta.get("TransferSyntaxUID"):
            dataset.file_meta.TransferSyntaxUID = (
                uid.ImplicitVRLittleEndian
                if dataset.original_encoding[0]
                else uid.ExplicitVRLittleEndian
            )
    return dataset


def _is_padding(tag: int, *_: object) -> bool:
    """pydicom would read zeros as millions of empty elements."""
    return int(tag) in (0, 0xFFFFFFFF, 0xFFFCFFFC)


def _is_pixel_data(tag: int, *_: object) -> bool:
    return tag == _PIXEL_DATA or _is_padding(tag)


def _read_dataset(data: bytes, stop_when: Any) -> Dataset:
    stream = formats.HeaderStream(data)
    if data.find(uid.DeflatedExplicitVRLittleEndian.encode(), 0, 2**16) >= 0:
        filereader.read_preamble(stream, force=True)
        meta = filereader.read_dataset(
            stream, False, True, stop_when=lambda tag, *_: tag.group != 2
        )
        if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            inflated = formats.HeaderStream(_inflate_bounded(memoryview(data)[stream.tell() :]))
            dataset = filereader.read_dataset(inflated, False, True, stop_when=stop_when)
            dataset.file_meta = FileMetaDataset(meta)
            return dataset
        stream.seek(0)
    return filereader.read_partial(stream, stop_when, force=True)


def _inflate_bounded(deflated: memoryview) -> bytes:
    """pydicom would inflate with no limit."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    inflated = inflater.decompress(deflated, formats.MAX_FILE_BYTES + 1)
    if len(inflated) > formats.MAX_FILE_BYTES:
        raise formats.make_unpacked_size_error(formats.MAX_FILE_BYTES)
    if not inflater.eof:
        raise formats.make_truncated_error()
    return inflated


def _check_complete(dataset: Dataset, file_bytes: int) -> None:
    if "Rows" in dataset and "Columns" in dataset:
        pixel_bits = dataset.get("SamplesPerPixel", 3) * dataset.get("BitsAllocated", 8)
        formats.check_size(dataset.Columns, dataset.Rows, pixel_bits // 8, file_bytes)
    if not dataset.get("PixelData"):
        raise formats.make_truncated_error()
    if dicom_encoding.is_compressed(dataset):
        if dicom_encoding.is_encapsulated(dataset):
            # Encapsulated pixels end in a delimiter, which pydicom has found.
            return
        if dicom_encoding.get_frame_count(dataset) > 1:
            raise UnreadableError(
                "its compressed frames are not encapsulated, as DICOM requires; "
                "export it uncompressed or one frame to a file"
            )
        raise formats.make_truncated_error()
    samples = 2 if dataset.PhotometricInterpretation == "YBR_FULL_422" else dataset.SamplesPerPixel
    planes = samples if dataset.get("PlanarConfiguration") else 1
    row_bytes = dataset.Columns * samples // planes * dataset.BitsAllocated // 8
    containers.check_rows_complete(dataset.PixelData, dataset.Rows * planes, row_bytes)
