"""Parsing an image file's header, and checking that the file is not truncated."""

import re
import struct
from itertools import islice
from typing import Any

import numpy as np
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.WebPImagePlugin import WebPImageFile

from opticdisc.shared.images import formats
from opticdisc.shared.images.formats import Format

_IMAGE_CLASSES: dict[Format, Any] = {
    "JPEG": JpegImageFile,
    "PNG": PngImageFile,
    "BMP": BmpImageFile,
    "WebP": WebPImageFile,
    "JPEG 2000": Jpeg2KImageFile,
    "PPM": PpmImageFile,
    "GIF": GifImageFile,
}
END_OF_JPEG = b"\xff\xd9"
_END_OF_PNG = b"IEND\xaeB`\x82"
_ZERO_RUN = re.compile(b"\0{64,}")


def open_image(data: bytes, file_format: Format) -> Any:
    """Return Pillow's lazily decoded image, after checking completeness and size limits.

    TIFF and DICOM have their own modules.
    """
    stream = formats.HeaderStream(data)
    # Opening a WebP already allocates memory for the image, whose size is not yet known.
    pixel_count = formats.MAX_PIXELS // 2 if file_format == "WebP" else 0
    with formats.translate_errors(file_format, pixel_count):
        image = _IMAGE_CLASSES[file_format](stream)
        is_16_bit_png = file_format == "PNG" and ";16" in image.tile[0].args
        formats.check_size(image.width, image.height, 6 if is_16_bit_png else 3, len(data))
        _check_complete(data, file_format, image, header_bytes=stream.tell())
    stream.remove_limits()
    return image


def _check_complete(data: bytes, file_format: Format, image: Any, header_bytes: int) -> None:
    # A JPEG's thumbnail has an end marker too, so look only after the header.
    if file_format == "JPEG" and data.rfind(END_OF_JPEG, header_bytes) < 0:
        raise formats.make_truncated_error()
    if file_format == "PNG" and data.rfind(_END_OF_PNG) < 0:
        raise formats.make_truncated_error()
    if file_format == "GIF" and not data.rstrip(b"\0\r\n ").endswith(b";"):
        raise formats.make_truncated_error()
    if file_format == "JPEG 2000" and data.rfind(END_OF_JPEG) < 0:
        raise formats.make_truncated_error()
    if file_format == "WebP" and _has_webp_hole(data, image.width * image.height):
        raise formats.make_truncated_error()
    if file_format == "BMP" and (tile := image.tile[0]).codec_name == "raw":
        check_rows_complete(memoryview(data)[tile.offset :], image.height, tile.args[1])
    if file_format == "PPM" and data.startswith(b"P6"):
        tile = image.tile[0]
        sample_bytes = 2 if tile.codec_name == "ppm" and tile.args[1] > 255 else 1
        row_bytes = 3 * sample_bytes * image.width
        check_rows_complete(memoryview(data)[tile.offset :], image.height, row_bytes)


def _has_webp_hole(data: bytes, pixel_count: int) -> bool:
    """Detect an unwritten block of zeros, which the decoder would accept as image data."""
    start, end = _find_webp_image_span(data)
    # A large black area can be coded as zeros too: a few in a lossy file, and in a lossless one
    # many, but then in many runs.
    if data.find(bytes(max(1024, pixel_count // 4000)), start, end) < 0:
        return False
    return not data.startswith(b"VP8L", start) or not any(
        islice(_ZERO_RUN.finditer(data, start, end), 2, 3)
    )


def _find_webp_image_span(data: bytes) -> tuple[int, int]:
    """Return where the first image's data starts and ends, past any metadata."""
    start = 12
    for _ in range(16):
        name, length = struct.unpack_from("<4sI", data, start)
        if name in (b"VP8 ", b"VP8L", b"ANMF"):
            return start, start + 8 + length
        start += 8 + length + length % 2
    raise formats.make_undecodable_error("WebP")


def check_rows_complete(pixels: bytes | memoryview, rows: int, row_bytes: int) -> None:
    """Reject uncompressed `pixels` that are truncated, or whose end was never written.

    Some programs preallocate a copy and then fill it. A black border is zeros too, but it tapers or
    has a counterpart at the other end, and never starts in the middle of a non-black row.
    """
    if row_bytes < 1 or len(pixels) < rows * row_bytes:
        raise formats.make_truncated_error()
    grid = np.frombuffer(pixels, np.uint8, rows * row_bytes).reshape(rows, row_bytes)
    if grid[-1].any():
        return
    nonzero_rows = np.flatnonzero(grid.max(axis=1))
    if len(nonzero_rows) < 2:
        return
    last_row, row_before = grid[nonzero_rows[-1]], grid[nonzero_rows[-1] - 1]
    surplus_rows = rows - 1 - nonzero_rows[-1] - nonzero_rows[0]
    ends_abruptly = np.count_nonzero(row_before) > row_bytes / 4
    lost_bytes = np.count_nonzero(row_before[np.flatnonzero(last_row)[-1] :] > 16)
    ends_within_a_row = surplus_rows > 0 and lost_bytes > row_bytes / 10
    if ends_abruptly and (ends_within_a_row or surplus_rows > rows / 4):
        raise formats.make_truncated_error()
