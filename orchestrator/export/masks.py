"""A mask of the photograph's size as a PNG, written from its contours.

A mask is a few runs of equal bytes per row, and deflate streams that end on a byte boundary can be
concatenated (RFC 1951, 3.2.3), so each run is deflated once and cached. At 2049 x 1751 this takes
1.0 ms of CPU, against 7.6 ms for `cv2.imencode`: it saves 15% of `run`.
"""

import struct
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.images.cup_masks import CUP, RIM

_ADLER_MODULUS = 65521
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"
_MAX_UNSPLIT_RUN = 2**13


def encode_mask_png(width_px: int, height_px: int, disc: Contour, cup: Contour | None) -> bytes:
    """Return 8-bit grey: 0 background, 128 rim, 255 cup. A pixel counts by its centre."""
    top = int(np.clip(disc[:, 1].min(), 0, height_px))
    rows_y_px = np.arange(top, int(np.clip(disc[:, 1].max() + 1, top, height_px)))
    disc_start, disc_end = _compute_spans(disc, rows_y_px, 0, width_px)
    cup_start = cup_end = disc_end
    if cup is not None:
        cup_start, cup_end = _compute_spans(cup, rows_y_px, disc_start, disc_end)

    # Each row begins with the byte of its filter, which is 0 like the background.
    row_starts = rows_y_px * (width_px + 1) + 1
    edges = np.column_stack([disc_start, cup_start, cup_end, disc_end]) + row_starts[:, None]
    edges = np.concatenate([[0], edges.ravel(), [height_px * (width_px + 1)]])
    values = np.append(np.tile([0, RIM, CUP, RIM], len(rows_y_px)), 0)
    lengths = np.diff(edges)
    runs = b"".join(map(_deflate_run, values.tolist(), lengths.tolist(), strict=False))
    stream = _ZLIB_HEADER + runs + _LAST_BLOCK + _compute_adler32(values, lengths)
    header = struct.pack(">IIBBBBB", width_px, height_px, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in ((b"IHDR", header), (b"IDAT", stream), (b"IEND", b""))
    )


def _compute_spans(
    contour: Contour, rows_y_px: NDArray[Any], low: Any, high: Any
) -> tuple[Any, Any]:
    """Return each row's first column inside the contour, and the one after its last."""
    left_px, right_px = geometry.compute_spans(contour, rows_y_px)
    start = np.clip(np.ceil(left_px), low, high)
    return start.astype(np.int64), np.clip(np.ceil(right_px), start, high).astype(np.int64)


@lru_cache(maxsize=2**14)
def _deflate_run(value: int, length: int) -> bytes:
    if length == 0:
        return b""
    power_of_2 = 1 << (length.bit_length() - 1)
    if length > max(power_of_2, _MAX_UNSPLIT_RUN):
        return _deflate_run(value, power_of_2) + _deflate_run(value, length - power_of_2)
    # Use the smallest window and hash table, since clearing them is most of the cost.
    deflater = zlib.compressobj(1, zlib.DEFLATED, -9, 4, zlib.Z_RLE)
    return deflater.compress(bytes([value]) * length) + deflater.flush(zlib.Z_SYNC_FLUSH)


def _compute_adler32(values: NDArray[Any], lengths: NDArray[Any]) -> bytes:
    """RFC 1950, 8.2: a byte adds to the second sum once for every byte from itself to the end."""
    to_end = np.cumsum(lengths[::-1])[::-1]
    weights = (lengths * to_end - lengths * (lengths - 1) // 2) % _ADLER_MODULUS
    first, second = 1 + values @ lengths, to_end[0] + values @ weights
    return struct.pack(">HH", second % _ADLER_MODULUS, first % _ADLER_MODULUS)
