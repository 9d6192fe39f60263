import io
import re
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images.decode import read_photograph
from tests.helpers import photographs

RGB = photographs.make_photograph()
VALID = photographs.make_jpeg()
PIXELS = read_photograph(VALID).rgb


def encode_jpeg(**options):
    file = io.BytesIO()
    Image.fromarray(RGB).save(file, "JPEG", quality=90, **options)
    return file.getvalue()


def insert_before(marker, stray):
    return lambda data: data.replace(marker, stray + marker, 1)


HARMLESS_DEVIATIONS = {
    "nothing": lambda data: data,
    "stray bytes in the header": insert_before(b"\xff\xc4", b"abc"),
    "stray bytes at the end": insert_before(b"\xff\xd9", b"written by the camera"),
    "padding at the end": insert_before(b"\xff\xd9", bytes(5000)),
    "a new JFIF version": lambda data: data.replace(b"JFIF\0\x01", b"JFIF\0\x02"),
    "zeros in the scan's header": lambda data: data.replace(b"\x11\x00\x3f\x00", b"\x11\0\0\0", 1),
}


def zero_block(data, fraction=0.4):
    start = int(fraction * len(data))
    return data[:start] + bytes(4096) + data[start + 4096 :]


@pytest.mark.parametrize("deviation", HARMLESS_DEVIATIONS)
def test_a_harmless_deviation_changes_no_pixel_and_hides_no_corruption(deviation, capfd):
    assert np.array_equal(read_photograph(HARMLESS_DEVIATIONS[deviation](VALID)).rgb, PIXELS)
    with pytest.raises(UnreadableError, match="damaged; copy it again"):
        read_photograph(HARMLESS_DEVIATIONS[deviation](zero_block(VALID)))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "marker_pattern"),
    [
        pytest.param({"restart_marker_rows": 1}, rb"\xff[\xd0-\xd7]", id="before restart markers"),
        pytest.param({"progressive": True}, rb"\xff[\xc4\xda]", id="between scans"),
    ],
)
@pytest.mark.parametrize("padding", [bytes(2), bytes(300), b"written by the camera"], ids=len)
@pytest.mark.parametrize("max_marker_count", [1, None])
def test_padding_inside_the_image_data_changes_no_pixel(
    options, marker_pattern, padding, max_marker_count
):
    data = padded = encode_jpeg(**options)
    markers = re.compile(marker_pattern).finditer(data, data.index(b"\xff\xda") + 2)
    for offset in reversed([marker.start() for marker in markers][:max_marker_count]):
        padded = padded[:offset] + padding + padded[offset:]

    assert padded != data
    assert np.array_equal(read_photograph(padded).rgb, read_photograph(data).rgb)


@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str
)
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.8])
def test_a_zeroed_missing_or_repeated_block_is_rejected(options, fraction):
    data = encode_jpeg(**options)
    start = int(fraction * len(data))

    for corrupt in (
        zero_block(data, fraction),
        data[:start] + data[start + 4096 :],
        data[: start + 4096] + data[start:],
    ):
        with pytest.raises(UnreadableError, match="copy it again"):
            read_photograph(corrupt)


def test_unused_bytes_after_corruption_are_not_accepted_as_padding():
    start = len(VALID) // 2

    with pytest.raises(UnreadableError, match="damaged"):
        read_photograph(VALID[: start + 300] + VALID[start:])


def test_corruption_in_one_thread_does_not_affect_another():
    def is_decoded(data):
        try:
            return np.array_equal(read_photograph(data).rgb, PIXELS)
        except UnreadableError:
            return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_decoded, [VALID, zero_block(VALID)] * 10)) == [True, False] * 10


@pytest.mark.parametrize("sampling", [0x111111, 0x211111, 0x121111, 0x221111, 0x411111])
def test_the_pixels_are_those_of_opencv(sampling):
    file = cv2.imencode(".jpg", RGB[:, :, ::-1], [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling])[1]

    assert np.array_equal(
        read_photograph(file.tobytes()).rgb, cv2.imdecode(file, cv2.IMREAD_COLOR_RGB)
    )


def test_hundreds_of_progressive_scans_are_rejected():
    data = encode_jpeg(progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]

    with pytest.raises(UnreadableError, match="64 progressive scans"):
        read_photograph(data[:-2] + last_scan * 100 + data[-2:])
