"""Reading the frame header of any JPEG or JPEG-LS stream. Pillow opens only 8-bit JPEG."""

import re
import struct
from dataclasses import dataclass

# The start of a segment that has a length.
SEGMENT_START = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
LOSSLESS_FRAME, JPEG_LS_FRAME = 0xC3, 0xF7
# C4, C8 and CC lie in the range of the SOF markers, but are none (ITU-T T.81, table B.1).
_FRAME_MARKERS = {*range(0xC0, 0xD0), JPEG_LS_FRAME} - {0xC4, 0xC8, 0xCC}
_COLOUR_MARKERS = {0xE0: b"JFIF\0", 0xEE: b"Adobe"}
# libjpeg ignores a shorter Adobe segment, which some exporters write.
_MIN_COLOUR_SEGMENT_BYTES = 16
_START_OF_SCAN = 0xDA
_MAX_SEGMENTS = 10_000


@dataclass(frozen=True, kw_only=True)
class FrameHeader:
    marker: int
    bit_depth: int
    # (columns, rows)
    size_px: tuple[int, int]
    component_count: int
    # A JFIF or Adobe segment, or subsampling, determines the colour model.
    declares_colour_model: bool
    scan_offset: int


def read_frame_header(data: bytes) -> FrameHeader:
    frames, has_colour_marker, end = [], False, 2
    for _ in range(_MAX_SEGMENTS):
        if not (match := SEGMENT_START.search(data, end)):
            break
        start, marker = match.start(), match[0][1]
        end = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        if marker in _FRAME_MARKERS:
            frames.append((marker, data[start + 4 : end]))
        elif marker in _COLOUR_MARKERS:
            is_complete = end - start >= _MIN_COLOUR_SEGMENT_BYTES
            has_colour_marker |= is_complete and data.startswith(_COLOUR_MARKERS[marker], start + 4)
        elif marker == _START_OF_SCAN and len(frames) == 1:
            frame_marker, payload = frames[0]
            bit_depth, rows, columns, component_count = struct.unpack_from(">BHHB", payload)
            return FrameHeader(
                marker=frame_marker,
                bit_depth=bit_depth,
                size_px=(columns, rows),
                component_count=component_count,
                declares_colour_model=has_colour_marker or len(set(payload[7::3])) > 1,
                scan_offset=end,
            )
        elif marker == _START_OF_SCAN:
            break
    raise ValueError(f"expected 1 SOF segment and then SOS, found {len(frames)} SOF segments")
