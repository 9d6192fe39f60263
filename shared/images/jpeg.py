"""Decoding a JPEG, and distinguishing corruption from harmless deviations from the standard.

libjpeg decodes a corrupt file to the end and only warns. OpenCV prints that warning and Pillow
drops it. simplejpeg gives the same pixels as fast, and raises the first warning as ValueError.
"""

import re
from contextlib import suppress
from functools import partial

import cv2
import numpy as np
import simplejpeg

from opticdisc.shared.domain.records import Rgb
from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images import containers, formats
from opticdisc.shared.images.jpeg_header import SEGMENT_START

_START_OF_SCAN, _JFIF, _ADOBE = 0xDA, 0xE0, 0xEE
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
# The text is libjpeg's only signal that it skipped bytes: simplejpeg exposes no warning code.
_STRAY_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker")
# The limit on unused bytes before a marker, unless they are zeros before the end marker.
_MAX_STRAY_BYTES = 1024
# Every scan passes over the whole image. Encoders write about ten.
_MAX_SCANS = 64
_BLOCK_PX = 8
# In grey levels: how much larger the step between two rows of blocks is than the steps beside it.
_SEAM_LEVELS = 2.5


def decode_rgb(data: bytes, size_px: tuple[int, int], reduction: int = 1) -> Rgb:
    """Return the pixels as stored, at 1 / `reduction` of (columns, rows), rounded up."""
    columns, rows = (-(-side_px // reduction) for side_px in size_px)
    decode_jpeg = partial(simplejpeg.decode_jpeg, min_width=columns, min_height=rows)
    with suppress(ValueError, KeyError):
        return decode_jpeg(data, strict=True)
    # A harmless warning about the header would hide a later one about the image data.
    data = _normalise_header(data)
    if not _has_standard_subsampling(data):
        image = containers.open_image(data, "JPEG")
        return np.asarray(image.convert("RGB").reduce(reduction))
    try:
        return decode_jpeg(data, strict=True)
    except ValueError as warning:
        match = _STRAY_BYTES_WARNING.search(str(warning))
    rgb = decode_jpeg(data, strict=False)
    # Corruption that desynchronises the decoder also leaves unused bytes.
    if not match or not _is_padding(data, int(match[1])) or _has_seam(rgb, reduction):
        raise formats.make_corrupt_error("JPEG")
    return rgb


def check_integrity(data: bytes, max_pixels: int) -> None:
    """Raise if the decoder detects corruption, for a JPEG that another library is to decode."""
    rows, columns, *_ = simplejpeg.decode_jpeg_header(_normalise_header(data))
    if rows * columns > max_pixels:
        raise formats.make_undecodable_error("JPEG")
    decode_rgb(data, (columns, rows))


def check_scan_count(data: bytes, header_bytes: int) -> None:
    """Reject a progressive JPEG with more than _MAX_SCANS scans, which could take minutes."""
    end = data.find(containers.END_OF_JPEG, header_bytes)
    if data.count(b"\xff\xda", header_bytes, end) > _MAX_SCANS:
        raise UnreadableError(
            f"the JPEG file is over the limit of {_MAX_SCANS} progressive scans; export it again"
        )


def _normalise_header(data: bytes) -> bytes:
    """Drop stray bytes and metadata, and correct the fields that libjpeg warns of and ignores."""
    parts, end, is_sequential = [data[:2]], 2, False
    while match := SEGMENT_START.search(data, end):
        start, marker = match.start(), match[0][1]
        end = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        segment = data[start:end]
        is_sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _START_OF_SCAN:
            # A sequential scan always holds coefficients 0 to 63. Some phones write zeros here.
            parts.append(segment[:-3] + b"\x00\x3f\x00" if is_sequential else segment)
            break
        if marker == _JFIF and segment.startswith(b"JFIF\0", 4):
            parts.append(segment[:9] + b"\x01" + segment[10:])
        elif marker < _JFIF or marker == _ADOBE:
            parts.append(segment)
    return b"".join([*parts, memoryview(data)[end:]])


def _has_standard_subsampling(data: bytes) -> bool:
    """simplejpeg supports only the standard chroma subsampling ratios."""
    try:
        simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:
        return False
    return True


def _is_padding(data: bytes, stray_byte_count: int) -> bool:
    zero_padded_end = bytes(stray_byte_count) + containers.END_OF_JPEG
    return stray_byte_count <= _MAX_STRAY_BYTES or zero_padded_end in data


def _has_seam(rgb: Rgb, reduction: int) -> bool:
    """Whether the image is discontinuous between two block rows, across much of its width.

    Each block is coded relative to the previous one, so corruption shifts and tints the rest.
    """
    strips = cv2.resize(rgb, (48, len(rgb)), interpolation=cv2.INTER_AREA).astype(np.float32)
    steps = np.abs(np.diff(strips, axis=0)).max(axis=2)
    if len(steps) < 3:
        return False
    # Row i of `excess` lies between the image's rows i + 1 and i + 2.
    excess = steps[1:-1] - np.maximum(steps[:-2], steps[2:])
    period = max(1, _BLOCK_PX // reduction)
    at_block_edges = excess[(period - 2) % period :: period]
    return bool((np.mean(at_block_edges > _SEAM_LEVELS, axis=1) > 0.3).any())
