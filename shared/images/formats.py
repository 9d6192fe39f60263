"""File format detection, size limits, and the errors that all formats share."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np

from opticdisc.shared.errors import (
    NotAPhotographError,
    OpticDiscError,
    TooLargeError,
    UnreadableError,
)
from opticdisc.shared.images import unsupported_formats

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 * 2**20
# Enough for MAX_PIXELS with three samples of 16 bits.
MAX_UNPACKED_BYTES = 384 * 2**20
# Decoding holds the file and up to two copies of its pixels, and must stay within 1 GB.
_MAX_BYTES_WITH_FILE = 512 * 2**20
TOO_LARGE_MESSAGE = f"the file is over the limit of {MAX_FILE_BYTES // 2**20} MB; export it smaller"

type Format = Literal["JPEG", "PNG", "TIFF", "BMP", "WebP", "JPEG 2000", "PPM", "GIF", "DICOM"]

_SIGNATURES: dict[Format, bytes] = {
    # First, because the 128 bytes before "DICM" may themselves be a TIFF header.
    "DICOM": rb".{128}DICM|[\x02\x08]\0[\0-\x18]\0.{5}",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "TIFF": rb"II[*+]\0(?!.{4}CR\x02)|MM\0[*+]",
    "BMP": rb"BM.{13}\0\0\0",
    "WebP": rb"RIFF.{4}WEBP",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PPM": rb"P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
    "GIF": rb"GIF8[79]a",
}
_SIGNATURE_BYTES = 1024
_MAX_ASPECT_RATIO = 32
# A photograph's header takes a few hundred reads. This many take under a second.
_MAX_HEADER_READS = 200_000
# A decoder's peak memory: three 32-bit samples, and the result.
_WORKING_BYTES_PER_PIXEL = 16


def make_truncated_error() -> UnreadableError:
    return UnreadableError("the file is truncated or was only partly copied; copy it again")


def make_corrupt_error(file_format: str) -> UnreadableError:
    return UnreadableError(
        f"part of the picture in the {file_format} file is damaged; copy it again"
    )


def make_undecodable_error(file_format: str) -> UnreadableError:
    return UnreadableError(
        f"the {file_format} file is damaged, truncated or of an unsupported kind; export it again"
    )


def make_unpacked_size_error(limit_bytes: int) -> TooLargeError:
    return TooLargeError(
        f"the file is too large: unpacked, it is over the limit of {limit_bytes // 2**20} MB; "
        "export it smaller"
    )


def detect_format(data: bytes) -> Format:
    """Detect the format from the content alone: files from a PACS have no extension."""
    if not data:
        raise UnreadableError("the file is empty; copy it again")
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(TOO_LARGE_MESSAGE)
    prefix = data[:_SIGNATURE_BYTES]
    for file_format, signature in _SIGNATURES.items():
        if re.match(signature, prefix, re.DOTALL):
            return file_format
    if data.count(0) == len(data):
        raise make_truncated_error()
    raise NotAPhotographError(unsupported_formats.get_rejection_reason(prefix))


def detect_codestream(data: bytes) -> Format | None:
    """Detect the format of a compressed DICOM frame. JPEG-LS has the signature of JPEG."""
    candidates: tuple[Format, ...] = ("JPEG", "JPEG 2000")
    return next((name for name in candidates if re.match(_SIGNATURES[name], data)), None)


def check_size(
    width_px: int, height_px: int, bytes_per_pixel: int = 3, file_bytes: int = 0
) -> None:
    if width_px < 1 or height_px < 1:
        raise UnreadableError("the picture has no pixels; export it again")
    if width_px * height_px > MAX_PIXELS:
        raise TooLargeError(
            f"the picture is {width_px} x {height_px} pixels, over the limit of "
            f"{MAX_PIXELS // 10**6} megapixels; export it smaller"
        )
    max_unpacked_bytes = min(MAX_UNPACKED_BYTES, _MAX_BYTES_WITH_FILE - file_bytes)
    if width_px * height_px * bytes_per_pixel > max_unpacked_bytes:
        raise make_unpacked_size_error(max_unpacked_bytes)
    if max(width_px, height_px) > _MAX_ASPECT_RATIO * min(width_px, height_px):
        raise NotAPhotographError(
            f"not a photograph: the picture is a thin strip of {width_px} x {height_px} pixels"
        )


@contextmanager
def translate_errors(file_format: Format, pixel_count: int = 0) -> Iterator[None]:
    """Raise any decoder exception as UnreadableError, unless the environment caused it."""
    try:
        yield
    except OpticDiscError, MemoryError, ImportError:
        raise
    except Exception as error:
        # C codecs report a failed allocation as they report corruption. If the memory that this
        # image needs is unavailable, this line raises MemoryError. It touches no page.
        np.empty(pixel_count * _WORKING_BYTES_PER_PIXEL, np.uint8)
        raise make_undecodable_error(file_format) from error


class HeaderStream(io.BytesIO):
    """A stream that limits the read count and the bytes read until `remove_limits` is called.

    The libraries parse headers in Python, and would spend minutes on megabytes of padding.
    """

    def __init__(self, data: bytes, max_bytes: float = float("inf")) -> None:
        super().__init__(data)
        self._reads_left: float = _MAX_HEADER_READS
        self._bytes_left = max_bytes

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = io.BytesIO.read(self, size)
        self._reads_left -= 1
        self._bytes_left -= len(chunk)
        if self._reads_left < 0 or self._bytes_left < 0:
            raise OverflowError("the header exceeds _MAX_HEADER_READS or max_bytes")
        return chunk

    def remove_limits(self) -> None:
        self._reads_left = self._bytes_left = float("inf")
