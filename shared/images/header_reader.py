"""Checking a file and reading its header, without decoding its pixels where possible."""

from contextlib import suppress

from opticdisc.shared.errors import NotAPhotographError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.images import containers, formats


def read_header(data: bytes) -> Header:
    """Raise UnreadableError or NotAPhotographError if the header alone shows the file invalid."""
    file_format = formats.detect_format(data)
    # pydicom takes 136 ms to import and tifffile 24 ms, so each is imported only for its format.
    if file_format == "DICOM":
        return _read_dicom_header(data)
    if file_format == "TIFF":
        from opticdisc.shared.images.tiff import TiffImage

        TiffImage(data)
    else:
        containers.open_image(data, file_format)
    return Header()


def _read_dicom_header(data: bytes) -> Header:
    from opticdisc.shared.images import dicom_file, dicom_header, dicom_subject

    dataset = dicom_file.open_photograph(data)
    header = dicom_header.to_header(dataset)
    if dicom_subject.detect_other_subject(dataset):
        from opticdisc.shared.images.decode import read_photograph

        # The pixels must confirm this header now: a file that passes intake gets a DICOM report.
        # An undecodable file is left to the worker, which reports it as failed.
        try:
            with suppress(UnreadableError):
                read_photograph(data)
        except NotAPhotographError as error:
            error.header = header
            raise
    return header
