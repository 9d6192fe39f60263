"""Decoding JPEG 2000, alone or as the frame of a DICOM file."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images import containers, formats, samples

_START_OF_CODESTREAM = b"\xff\x4f\xff\x51"
_CODING_STYLE = b"\xff\x52"
_START_OF_TILE = b"\xff\x90\x00\x0a"
_HOLE = bytes(2048)
# A full decode beyond either limit takes over 4 s, so such an image is decoded at its working size.
_SLOW_DECODE_PIXELS = 13_000_000
_SLOW_DECODE_BYTES = 16 * 2**20


def decode_samples(data: bytes, image: Any) -> tuple[NDArray[Any], int]:
    """Return the samples, and the reduction that they already have. `image` is the header."""
    _check_for_holes(data)
    reduction = samples.choose_reduction(*image.size)
    is_slow = image.width * image.height > _SLOW_DECODE_PIXELS or len(data) > _SLOW_DECODE_BYTES
    if is_slow and reduction > 1:
        return _decode_reduced(data, image, reduction), reduction
    # OpenCV, since Pillow keeps only 8 bits of a colour image.
    decoded = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if decoded is None:
        # OpenCV does not support subsampled chroma.
        return np.asarray(image.convert("RGB")), 1
    return cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB) if decoded.ndim == 3 else decoded, 1


def has_colour_transform(data: bytes) -> bool:
    """Whether the file declares a colour transform, which the decoder then inverts."""
    boxes = data[: data.index(_START_OF_CODESTREAM)]
    is_sycc = b"colr\x01\0\0\0\0\0\x12" in boxes
    return is_sycc or bool(_read_coding_style(data)[8])


def _check_for_holes(data: bytes) -> None:
    """Detect an unwritten block of zeros, which the decoder would accept as image data."""
    # An empty precinct may be coded as a zero, so a file with many can hold long runs of them.
    has_precincts = _read_coding_style(data)[4] & 1
    start, end = data.index(_START_OF_TILE), data.rindex(containers.END_OF_JPEG)
    if not has_precincts and data.find(_HOLE, start, end) >= 0:
        raise formats.make_truncated_error()


def _read_coding_style(data: bytes) -> bytes:
    start = data.index(_START_OF_CODESTREAM) + 2
    for _ in range(1000):
        if data.startswith(_CODING_STYLE, start):
            return data[start : start + 10]
        start += 2 + int.from_bytes(data[start + 2 : start + 4])
    raise ValueError("no COD marker among the first 1000 segments of the codestream")


def _decode_reduced(data: bytes, image: Any, reduction: int) -> NDArray[Any]:
    width_px, height_px = image.size
    level_count = reduction.bit_length() - 1
    if _read_coding_style(data)[9] < level_count:
        raise UnreadableError(
            "the JPEG 2000 picture is too large to read without reduced resolutions in the file; "
            "export it as JPEG or TIFF"
        )
    # Pillow rounds the reduced size to the nearest pixel, where the decoder rounds it up.
    image._size = tuple(-(-side_px // reduction) * reduction for side_px in image.size)
    image.reduce = level_count
    image.load()
    decoded = np.asarray(image.convert("RGB"))
    # A wavelet sample lies on the first pixel of its block; `Photograph` expects the centre.
    shift_px = (reduction - 1) / (2 * reduction)
    return cv2.warpAffine(
        decoded,
        np.array([[1, 0, -shift_px], [0, 1, -shift_px]]),
        (width_px // reduction, height_px // reduction),
        flags=cv2.INTER_CUBIC,
        borderMode=cv2.BORDER_REPLICATE,
    )
