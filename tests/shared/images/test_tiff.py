import io

import numpy as np
import pytest
import tifffile

from opticdisc.shared.errors import NotAPhotographError, UnreadableError
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.images.header_reader import read_header
from tests.helpers import photographs

RGB = photographs.make_photograph(0, 240)[20:220]
THUMBNAIL = RGB[::4, ::4]
DEPTHS = {
    "8 bits": RGB,
    "16 bits": RGB.astype(np.uint16) * 257,
    "signed": RGB.astype(np.int16),
    "32 bits": RGB.astype(np.uint32) * 0x01010101,
    "half floats": (RGB / 255).astype(np.float16),
    "floats to 255": RGB.astype(np.float32),
    "doubles with NaN for black": np.where(RGB, RGB / 255, np.nan),
}


def encode_tiff(*pages, **file_options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **file_options) as writer:
        for samples, options in pages:
            writer.write(samples, **{"photometric": "rgb"} | options)
    return file.getvalue()


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize(
    ("options", "file_options"),
    [
        ({}, {"byteorder": ">"}),
        ({"compression": "lzw", "predictor": True}, {}),
        ({"compression": "zlib", "tile": (64, 64)}, {"bigtiff": True}),
    ],
    ids=["plain", "LZW", "tiles"],
)
def test_every_depth_and_layout_gives_identical_pixels(depth, is_planar, options, file_options):
    samples = DEPTHS[depth].transpose(2, 0, 1) if is_planar else DEPTHS[depth]
    layout = {"planarconfig": "separate" if is_planar else "contig"}

    assert np.array_equal(
        read_photograph(encode_tiff((samples, options | layout), **file_options)).rgb, RGB
    )


@pytest.mark.parametrize(
    "pages",
    [
        [(THUMBNAIL, {"subfiletype": 1}), (RGB, {})],
        [(THUMBNAIL, {}), (RGB, {})],
        [(RGB, {}), (THUMBNAIL, {})],
        [(THUMBNAIL, {"subfiletype": 1, "subifds": 1}), (RGB, {})],
        [(RGB[:, :, 1], {"photometric": "minisblack"}), (RGB, {})],
        [(RGB, {}), (RGB, {})],
    ],
    ids=["marked", "unmarked", "last", "above", "grey page", "same twice"],
)
def test_the_main_image_is_selected_on_any_page(pages):
    photograph = read_photograph(encode_tiff(*pages))

    assert np.array_equal(photograph.rgb, RGB)
    assert not photograph.warnings


def test_a_file_truncated_after_its_thumbnail_is_rejected():
    data = encode_tiff((THUMBNAIL, {"subfiletype": 1}), (RGB, {}))

    for length in (THUMBNAIL.size + 300, len(data) // 2):
        with pytest.raises(UnreadableError, match="truncated"):
            read_header(data[:length])


def test_a_missing_tile_is_rejected():
    tiles = iter([RGB[:112, :112], None, RGB[:112, :112], RGB[:112, :112]])
    options = {"shape": (224, 224, 3), "dtype": "uint8", "tile": (112, 112), "compression": "zlib"}

    with pytest.raises(UnreadableError, match="copy it again"):
        read_header(encode_tiff((tiles, options)))


def test_jpeg_in_tiff_is_decoded_and_its_corruption_is_detected():
    data = encode_tiff((RGB, {"compression": "jpeg"}))

    assert np.abs(read_photograph(data).rgb.astype(int) - RGB).mean() < 2
    with pytest.raises(UnreadableError, match="damaged"):
        read_photograph(data[:-4000] + bytes(1000) + data[-3000:])


def test_a_raw_file_is_not_measured_from_its_preview():
    preview = (RGB, {"subfiletype": 1, "subifds": 1})
    sensor = (np.ones((400, 480), np.uint16), {"photometric": "cfa"})

    with pytest.raises(NotAPhotographError, match="RAW"):
        read_header(encode_tiff(preview, sensor))


def test_floats_that_unpack_past_the_limit_are_too_large():
    file = io.BytesIO(encode_tiff((DEPTHS["floats to 255"], {"metadata": None})))
    with tifffile.TiffFile(file) as opened:
        for name in ("ImageWidth", "ImageLength"):
            opened.pages.first.tags[name].overwrite(7000)

    with pytest.raises(UnreadableError, match="too large"):
        read_header(file.getvalue())
