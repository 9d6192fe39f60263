import struct
import subprocess
from functools import partial

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels import convert_color_space

from opticdisc.shared.errors import NotAPhotographError, TooLargeError, UnreadableError
from opticdisc.shared.images import formats, jpeg_2000
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.images.dicom_pixels import TRANSFER_SYNTAXES
from opticdisc.shared.images.header_reader import read_header
from opticdisc.shared.images.jpeg_header import read_frame_header
from tests.helpers import photographs
from tests.helpers.dicom_files import (
    compress_dataset,
    compress_jpeg,
    encapsulate_frame,
    make_dataset,
    to_bytes,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

RGB = photographs.make_photograph(0, 240)[20:220]
YBR = convert_color_space(RGB, "RGB", "YBR_FULL")
PIXEL_DATA_TAG = b"\xe0\x7f\x10\x00"


def scale_samples(bit_depth):
    scaled = np.rint(RGB * ((2**bit_depth - 1) / 255))
    return scaled.astype(np.uint16 if bit_depth > 8 else np.uint8)


def encode_lossless_jpeg(pixels, bitspersample=8, predictor=1):
    return imagecodecs.jpeg8_encode(
        pixels, lossless=True, predictor=predictor, bitspersample=bitspersample
    )


def encode_rle(pixels, bitspersample):
    instance = compress_dataset(make_dataset(rgb=pixels), uid.RLELossless)
    return get_frame(instance.PixelData, 0, number_of_frames=1)


def encode_jpeg_ls(pixels, bitspersample, level=0):
    return imagecodecs.jpegls_encode(pixels, level=level)


encode_j2k = partial(imagecodecs.jpeg2k_encode, codecformat="J2K")
# The encoder, the bit depths to test, and the tolerated mean error.
ENCODERS = {
    uid.JPEGBaseline8Bit: (partial(imagecodecs.jpeg8_encode, level=95), [8], 2),
    uid.JPEGExtended12Bit: (partial(imagecodecs.jpeg8_encode, level=95), [8, 12], 2),
    uid.JPEGLossless: (partial(encode_lossless_jpeg, predictor=6), [8, 12, 16], 0),
    uid.JPEGLosslessSV1: (encode_lossless_jpeg, [8, 10, 12, 16], 0),
    uid.JPEGLSLossless: (encode_jpeg_ls, [8, 12, 16], 0),
    uid.JPEGLSNearLossless: (partial(encode_jpeg_ls, level=2), [8, 16], 2),
    uid.JPEG2000Lossless: (encode_j2k, [8, 12, 16], 0),
    uid.JPEG2000: (partial(encode_j2k, reversible=False), [8, 16], 2),
    uid.HTJ2KLossless: (partial(imagecodecs.htj2k_encode, reversible=True), [8, 12, 16], 0),
    uid.HTJ2KLosslessRPCL: (
        partial(imagecodecs.htj2k_encode, reversible=True, prog_order="RPCL", tlm=True),
        [8, 16],
        0,
    ),
    uid.HTJ2K: (partial(imagecodecs.htj2k_encode, reversible=False), [8, 16], 2),
    uid.RLELossless: (encode_rle, [8, 16], 0),
}


def make_compressed(syntax, bit_depth=8, **attributes):
    pixels = scale_samples(bit_depth)
    frame = bytes(ENCODERS[syntax][0](pixels, bitspersample=bit_depth))
    instance = make_dataset(rgb=pixels, BitsStored=bit_depth, HighBit=bit_depth - 1, **attributes)
    return encapsulate_frame(instance, frame, syntax, "RGB")


def extract_frame(instance):
    return get_frame(instance.PixelData, 0, number_of_frames=1)


def replace_pixel_data(instance, value):
    """Return the file with `value` as PixelData of defined length, which pydicom would refuse."""
    header = to_bytes(instance).partition(PIXEL_DATA_TAG)[0]
    return header + PIXEL_DATA_TAG + b"OB\0\0" + struct.pack("<I", len(value)) + value


def compute_mean_error(data):
    read_header(data)
    return np.abs(read_photograph(data).rgb.astype(int) - RGB).mean()


@pytest.mark.parametrize("syntax", TRANSFER_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_every_listed_transfer_syntax_decodes(syntax):
    if not syntax.is_compressed:
        instance = make_dataset(rgb=RGB)
        instance.file_meta.TransferSyntaxUID = syntax
        assert compute_mean_error(to_bytes(instance)) == 0
        return
    _, bit_depths, tolerance = ENCODERS[syntax]
    for bit_depth in bit_depths:
        assert compute_mean_error(to_bytes(make_compressed(syntax, bit_depth))) <= tolerance


@pytest.mark.parametrize("syntax", [uid.JPEG2000MC, uid.MPEG4HP41], ids=str)
def test_an_unlisted_transfer_syntax_is_named(syntax):
    instance = make_compressed(uid.JPEGBaseline8Bit)
    instance.file_meta.TransferSyntaxUID = syntax

    with pytest.raises(UnreadableError, match="is not supported") as rejection:
        read_photograph(to_bytes(instance))

    assert syntax.name in str(rejection.value)


@pytest.mark.parametrize(
    ("options", "tolerance"), [(["+e1"], 0), (["+el"], 0), (["+ee", "+bt"], 2)], ids=str
)
def test_high_bit_depth_jpeg_from_dcmtk_decodes(program, tmp_path, options, tolerance):
    (tmp_path / "in").write_bytes(to_bytes(make_dataset(rgb=scale_samples(16))))
    subprocess.run([program("dcmcjpeg"), *options, "in", "out"], cwd=tmp_path, check=True)

    assert compute_mean_error((tmp_path / "out").read_bytes()) <= tolerance


def test_large_htj2k_is_decoded_at_reduced_resolution(monkeypatch):
    rgb = photographs.make_photograph(0, 2000)
    frame = bytes(imagecodecs.htj2k_encode(rgb, reversible=True))
    data = to_bytes(encapsulate_frame(make_dataset(rgb=rgb), frame, uid.HTJ2KLossless, "YBR_RCT"))
    expected = read_photograph(data).rgb
    monkeypatch.setattr(jpeg_2000, "_SLOW_DECODE_PIXELS", 0)

    assert np.abs(read_photograph(data).rgb.astype(int) - expected).mean() < 1


HIGH_BIT_DEPTHS = [(uid.HTJ2KLossless, 16), (uid.JPEGLosslessSV1, 16), (uid.JPEGExtended12Bit, 12)]


@pytest.mark.parametrize(("syntax", "bit_depth"), HIGH_BIT_DEPTHS)
def test_a_frame_larger_than_its_header_is_rejected(syntax, bit_depth):
    with pytest.raises(UnreadableError, match="differ in size"):
        read_photograph(to_bytes(make_compressed(syntax, bit_depth, Rows=100)))


@pytest.mark.parametrize(("syntax", "bit_depth"), HIGH_BIT_DEPTHS)
def test_a_truncated_frame_is_rejected(syntax, bit_depth):
    instance = make_compressed(syntax, bit_depth)
    frame = extract_frame(instance)
    encapsulate_frame(instance, frame[: len(frame) // 2], syntax, "RGB")

    with pytest.raises(UnreadableError, match="truncated"):
        read_photograph(to_bytes(instance))


def test_the_size_limit_applies_to_the_bit_depth_of_the_frame(monkeypatch):
    monkeypatch.setattr(formats, "MAX_UNPACKED_BYTES", RGB.nbytes)

    with pytest.raises(TooLargeError):
        read_photograph(to_bytes(make_compressed(uid.JPEGLosslessSV1, 16, BitsAllocated=8)))


def test_a_mutated_jpeg_header_is_parsed_or_rejected():
    frame = bytes(encode_lossless_jpeg(RGB))[:200]
    generator, outcomes = np.random.default_rng(0), set()
    for _ in range(500):
        mutated = np.frombuffer(frame, np.uint8).copy()
        mutated[generator.integers(100, size=3)] = generator.integers(256, size=3)
        try:
            outcomes.add(read_frame_header(mutated.tobytes()).size_px == (240, 200))
        except ValueError, struct.error:
            outcomes.add(None)

    assert outcomes == {True, False, None}


@pytest.mark.parametrize("pixels", [RGB, YBR], ids=["RGB", "YBR"])
@pytest.mark.parametrize("label", ["RGB", "rgb", "", "YBR_FULL", "YBR_FULL_422", "YBR_ICT"])
def test_uncompressed_samples_are_read_under_any_colour_label(pixels, label):
    instance = make_dataset(rgb=pixels, PhotometricInterpretation=label)

    assert compute_mean_error(to_bytes(instance)) < 1


def test_subsampled_chroma_labelled_as_full_is_read():
    pairs = YBR.reshape(-1, 6)[:, [0, 3, 1, 2]]
    instance = make_dataset(
        rgb=RGB, PhotometricInterpretation="YBR_FULL", PixelData=pairs.tobytes()
    )

    assert compute_mean_error(to_bytes(instance)) < 2


def test_ybr_samples_compressed_as_if_rgb_are_read():
    instance = compress_jpeg(make_dataset(rgb=YBR), quality=98, subsampling=0)

    assert compute_mean_error(to_bytes(instance)) < 2


def test_a_second_conversion_from_ybr_is_named():
    instance = make_dataset(rgb=convert_color_space(RGB, "YBR_FULL", "RGB"))

    with pytest.raises(UnreadableError, match="converted from YBR twice"):
        read_photograph(to_bytes(instance))


def test_a_green_tinted_image_is_not_reported_as_a_conversion_error():
    tinted = np.zeros_like(RGB[50:150, 50:190])
    tinted[:, :, 1] = RGB[50:150, 50:190, 1] * 1.3

    with pytest.raises(NotAPhotographError, match="one channel"):
        read_photograph(to_bytes(make_dataset(rgb=tinted)))


@pytest.mark.parametrize("background", [(0, 128, 128), (0, 135, 0)])
def test_a_screenshot_background_is_not_mistaken_for_a_ybr_border(background):
    screen = np.full((300, 400, 3), background, np.uint8)
    screen[50:250, 80:320] = RGB

    assert np.array_equal(read_photograph(to_bytes(make_dataset(rgb=screen))).rgb, screen)


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_an_unencapsulated_frame_is_read(syntax):
    instance = make_compressed(syntax)

    data = replace_pixel_data(instance, extract_frame(instance))

    assert compute_mean_error(data) <= ENCODERS[syntax][2]


def test_a_truncated_unencapsulated_frame_is_rejected_by_read_header():
    instance = make_compressed(uid.JPEGBaseline8Bit)

    with pytest.raises(UnreadableError, match="truncated"):
        read_header(replace_pixel_data(instance, extract_frame(instance))[:-2000])


def test_several_unencapsulated_frames_are_named():
    instance = make_compressed(uid.JPEGBaseline8Bit, NumberOfFrames=2)

    with pytest.raises(UnreadableError, match="not encapsulated"):
        read_header(replace_pixel_data(instance, extract_frame(instance) * 2))


@pytest.mark.parametrize(
    "stated_syntax", [uid.ExplicitVRLittleEndian, uid.JPEGBaseline8Bit, uid.JPEG2000Lossless]
)
@pytest.mark.parametrize("actual_syntax", [uid.JPEGLosslessSV1, uid.JPEG2000Lossless, None])
def test_pixel_data_in_another_transfer_syntax_than_stated_is_read(stated_syntax, actual_syntax):
    instance = make_compressed(uid.JPEGBaseline8Bit)
    instance.file_meta.TransferSyntaxUID = stated_syntax
    value = extract_frame(make_compressed(actual_syntax)) if actual_syntax else RGB.tobytes()

    assert compute_mean_error(replace_pixel_data(instance, value)) == 0


@pytest.mark.parametrize(
    ("manufacturer", "reason"),
    [("Carl Zeiss Meditec", "Zeiss's proprietary"), ("Invented", "proprietary vendor encoding")],
)
def test_a_frame_without_a_signature_is_reported_as_a_vendor_encoding(manufacturer, reason):
    instance = make_compressed(uid.JPEG2000Lossless, Manufacturer=manufacturer)
    encapsulate_frame(instance, extract_frame(instance)[::-1], uid.JPEG2000Lossless, "RGB")

    with pytest.raises(UnreadableError, match=reason):
        read_photograph(to_bytes(instance))


def test_a_short_adobe_segment_does_not_override_the_dicom_header():
    frame = bytes(imagecodecs.jpeg8_encode(RGB, 95, colorspace="YCBCR", subsampling="444"))
    short_segment = b"\xff\xee\x00\x0cAdobe" + bytes(5)
    frame = frame[:2] + short_segment + frame[20:]
    instance = encapsulate_frame(make_dataset(rgb=RGB), frame, uid.JPEGBaseline8Bit, "RGB")

    assert compute_mean_error(to_bytes(instance)) < 2
