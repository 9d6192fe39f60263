import gzip
import io
import struct
import subprocess
import sys
import zipfile
import zlib
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from opticdisc.shared.domain.records import ImageWarning
from opticdisc.shared.errors import NotAPhotographError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.images import formats, jpeg_2000
from opticdisc.shared.images.decode import (
    compute_fingerprint,
    from_array,
    is_same_image,
    read_photograph,
)
from opticdisc.shared.images.header_reader import read_header
from tests.helpers import dicom_files, photographs

RGB = photographs.make_photograph(0, 240)[20:220]
FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "JPEG2000", "PPM", "GIF"]


def encode_image(image, file_format, **options):
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, file_format, **options)
    return file.getvalue()


def make_zip(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr(name, "content")
    return file.getvalue()


def encode_with_orientation(rgb, file_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode_image(rgb, file_format, exif=exif)


def compute_mean_error(first, second):
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "BMP", "WEBP", "JPEG2000", "PPM"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_lossless_file_gives_identical_pixels_with_or_without_alpha(file_format, mode):
    photograph = read_photograph(
        encode_image(Image.fromarray(RGB).convert(mode), file_format, lossless=True)
    )

    assert np.array_equal(photograph.rgb, RGB)
    assert not photograph.warnings
    assert (photograph.width_px, photograph.height_px, photograph.reduction) == (240, 200, 1)


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("P", "PNG"), ("P", "BMP"), ("P", "TIFF"), ("P", "GIF"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_palette_and_cmyk_files_keep_their_colours(mode, file_format):
    image = Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE)

    photograph = read_photograph(encode_image(image, file_format))

    assert compute_mean_error(photograph.rgb, RGB) < 3
    assert photograph.warnings == ({ImageWarning.FEW_COLOURS} if mode == "P" else set())


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "GIF", "TIFF"])
def test_differing_frames_give_a_warning(file_format):
    data = encode_image(RGB, file_format, save_all=True, append_images=[Image.fromarray(RGB[::-1])])

    photograph = read_photograph(data)

    assert compute_mean_error(photograph.rgb, RGB) < 4
    assert ImageWarning.MULTIPLE_IMAGES in photograph.warnings


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
@pytest.mark.parametrize(
    ("manufacturer", "image_warnings"), [("Optos", {ImageWarning.WIDE_FIELD}), ("Canon", set())]
)
def test_a_wide_field_manufacturer_in_the_exif_gives_a_warning(
    file_format, manufacturer, image_warnings
):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = manufacturer

    assert read_photograph(encode_image(RGB, file_format, exif=exif)).warnings == image_warnings


def test_a_large_jpeg_2000_is_decoded_reduced_and_aligned(monkeypatch):
    rgb = cv2.resize(RGB[80:120], (4001, 203), interpolation=cv2.INTER_CUBIC)
    monkeypatch.setattr(jpeg_2000, "_SLOW_DECODE_PIXELS", 0)

    photograph = read_photograph(encode_image(rgb, "JPEG2000"))

    assert (photograph.width_px, photograph.height_px, photograph.reduction) == (4001, 203, 4)
    assert compute_mean_error(photograph.rgb, from_array(rgb).rgb) < 0.6


@pytest.mark.parametrize("file_format", ["WEBP", "JPEG2000", "PNG"])
def test_an_unwritten_block_is_detected(file_format):
    data = bytearray(encode_image(RGB, file_format, quality=100))
    data[4096:8192] = bytes(4096)

    with pytest.raises(UnreadableError, match="truncated"):
        read_photograph(bytes(data))


def test_megabytes_of_padding_in_a_header_are_not_parsed(monkeypatch):
    reads = []
    read = formats.HeaderStream.read
    monkeypatch.setattr(formats.HeaderStream, "read", lambda *a: reads.append(0) or read(*a))

    with pytest.raises(UnreadableError, match="truncated"):
        read_header(encode_image(RGB, "JPEG")[:20] + bytes(20_000_000))

    assert len(reads) < 300_000


def test_a_codec_failure_without_memory_raises_memory_error():
    with pytest.raises(MemoryError), formats.translate_errors("PNG", pixel_count=2**50):
        raise ValueError("cannot decode")


@pytest.mark.parametrize("extension", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_depth_kept_in_16_bits_gives_the_8_bit_image(extension, bits):
    samples = np.round(RGB[:, :, ::-1] * ((2**bits - 1) / 255)).astype(np.uint16)

    assert np.array_equal(read_photograph(cv2.imencode(extension, samples)[1].tobytes()).rgb, RGB)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(file_format, orientation):
    data = encode_with_orientation(RGB, file_format, orientation)

    photograph = read_photograph(data)

    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert (photograph.width_px, photograph.height_px) == expected.size
    assert compute_mean_error(photograph.rgb, np.asarray(expected)) < 0.1


@pytest.mark.parametrize("orientation", [1, 3, 5, 6, 8])
@pytest.mark.parametrize("shape", [(200, 4000), (203, 4003)])
def test_a_reduced_jpeg_is_aligned_with_the_oriented_image(orientation, shape):
    rgb = np.full((*shape, 3), (120, 40, 20), np.uint8)
    rgb[90:131, 1001:1042] = (250, 200, 150)
    data = encode_with_orientation(rgb, "JPEG", orientation)

    photograph = read_photograph(data)

    def compute_centroid_px(green):
        moments = cv2.moments(np.maximum(green.astype(np.float32) - 50, 0))
        return np.array([moments["m10"], moments["m01"]]) / moments["m00"]

    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert photograph.reduction == 4
    assert photograph.rgb.shape == from_array(expected).rgb.shape
    assert compute_centroid_px(photograph.rgb[..., 1]) * 4 + 1.5 == pytest.approx(
        compute_centroid_px(expected[..., 1]), abs=0.3
    )


@pytest.mark.parametrize(("width_px", "reduction"), [(1999, 1), (2000, 2), (4288, 4), (8000, 8)])
def test_the_reduced_side_is_1000_pixels_or_more(width_px, reduction):
    photograph = from_array(cv2.resize(RGB, (width_px, 256)))

    assert photograph.reduction == reduction
    assert photograph.rgb.shape == (256 // reduction, width_px // reduction, 3)


@pytest.mark.parametrize(
    "array",
    [
        RGB / 255,
        (RGB / 255).astype(np.float32),
        RGB.astype(np.uint16) * 257,
        RGB.astype(int),
        RGB * 1.0,
    ],
)
def test_an_array_of_any_common_dtype_gives_the_same_image(array):
    assert np.array_equal(from_array(array).rgb, RGB)


@pytest.mark.parametrize(
    "array", [RGB / 127.5 - 1, RGB.transpose(2, 0, 1), RGB * np.nan, RGB[:0], RGB[0, 0]]
)
def test_an_invalid_array_is_rejected(array):
    with pytest.raises(UnreadableError):
        from_array(array)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("is_full_length", [False, True])
def test_a_truncated_file_is_rejected_by_read_header(file_format, is_full_length):
    data = encode_image(RGB, file_format)
    half = data[: len(data) // 2]

    with pytest.raises(UnreadableError, match="truncated"):
        read_header(half.ljust(len(data), b"\0") if is_full_length else half)


def test_a_thumbnails_end_marker_does_not_hide_truncation():
    data = encode_image(RGB, "JPEG", comment=encode_image(RGB[:8, :8], "JPEG"))

    with pytest.raises(UnreadableError, match="truncated"):
        read_photograph(data[:-500])


def test_padding_after_a_complete_jpeg_is_accepted():
    assert read_header(encode_image(RGB, "JPEG") + bytes(5000)) == Header()


@pytest.mark.parametrize("file_format", ["TIFF", "BMP"])
@pytest.mark.parametrize("rows", [(40, 40), (0, 40), (40, 0)])
def test_a_black_border_is_not_reported_as_truncation(file_format, rows):
    bordered = np.pad(RGB, (rows, (0, 0), (0, 0)))

    assert np.array_equal(read_photograph(encode_image(bordered, file_format)).rgb, bordered)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("file_format", FORMATS)
def test_a_grey_image_is_rejected(mode, file_format):
    with pytest.raises(NotAPhotographError, match="grey"):
        read_photograph(encode_image(Image.fromarray(RGB[:, :, 1]).convert(mode), file_format))


LEVELS = np.arange(256.0)[:, None]
TINTS = {
    "green": LEVELS * [0.5, 1.3, 0.7],
    "nearly grey": LEVELS * [1.6, 1.53, 1.5],
    "like a fundus": LEVELS * [1.8, 1, 0.4],
    "sepia": 255 * (LEVELS / 255) ** [0.7, 1, 1.5],
}


def embed_in_window(rgb):
    screen = np.full((1000, 1400, 3), (225, 232, 240), np.uint8)
    screen[:60], screen[200:840, 400:1040] = (40, 80, 160), rgb
    return screen


@pytest.mark.parametrize("tint", TINTS)
@pytest.mark.parametrize("file_format", ["BMP", "JPEG"])
def test_a_tinted_single_channel_image_is_rejected(tint, file_format):
    tinted = TINTS[tint].clip(0, 255).astype(np.uint8)[photographs.make_photograph()[:, :, 1]]
    cv2.putText(tinted, "OD 30", (10, 30), cv2.FONT_HERSHEY_SIMPLEX, 1, (255, 255, 0), 2)

    with pytest.raises(NotAPhotographError, match="one channel with a tint"):
        read_photograph(encode_image(tinted, file_format))


@pytest.mark.parametrize(
    "transform",
    [
        lambda rgb: rgb // 7,
        lambda rgb: cv2.convertScaleAbs(rgb, alpha=1.6),
        lambda rgb: rgb[:, :, ::-1],
        lambda rgb: rgb[220:360, 40:180],
        embed_in_window,
    ],
    ids=["dark", "bright", "swapped", "cropped", "screenshot"],
)
def test_a_poor_colour_photograph_is_not_classified_as_tinted(transform):
    rgb = np.ascontiguousarray(transform(photographs.make_photograph()))

    assert read_photograph(encode_image(rgb, "JPEG")).rgb.shape == rgb.shape


@pytest.mark.parametrize("level", [0, 6, 255])
@pytest.mark.parametrize("file_format", FORMATS)
def test_a_blank_frame_is_accepted(level, file_format):
    assert read_photograph(encode_image(np.full_like(RGB, level), file_format)).rgb.max() == level


def test_an_image_over_the_limit_is_rejected_from_its_header():
    data = bytearray(encode_image(RGB, "PNG"))
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))

    with pytest.raises(UnreadableError, match=r"30000 x 30000 .* 64 megapixels"):
        read_header(bytes(data))


@pytest.mark.parametrize(
    ("data", "error", "reason"),
    [
        (b"", UnreadableError, "empty"),
        (bytes(1000), UnreadableError, "partly copied"),
        (b"%PDF-1.7 a letter", NotAPhotographError, "a PDF document .* export the photograph"),
        (make_zip("a.jpg"), NotAPhotographError, "a zip archive .* unpack it"),
        (make_zip("[Content_Types].xml"), NotAPhotographError, "an Office document"),
        (gzip.compress(b"a photograph", mtime=0), NotAPhotographError, "gzip .* unpack it"),
        (b"II*\0\x10\0\0\0CR\x02\0", NotAPhotographError, "RAW .* develop it"),
        (b"\0\0\0\x18ftypcrx \0\0\0\x01", NotAPhotographError, "RAW"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", NotAPhotographError, "HEIC .* convert it"),
        (encode_image(RGB[:16, :16], "AVIF"), NotAPhotographError, "AVIF .* convert it"),
        (b"\0\0\0\x18ftypisom\0\0\0\0", NotAPhotographError, "a video"),
        (b"P1 was the first patient", NotAPhotographError, "not an image"),
        (
            encode_image(np.zeros((1, 999_999, 3), "u1"), "PNG"),
            NotAPhotographError,
            "999999 x 1 pixels",
        ),
        (b"BMI,weight\n22.5,70\n", NotAPhotographError, "not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_formats_are_rejected_with_the_reason(data, error, reason):
    with pytest.raises(error, match=reason):
        read_photograph(data)


SMALL = RGB[::5, ::5].copy()
SAMPLES = [
    *(encode_image(SMALL, file_format) for file_format in FORMATS),
    dicom_files.make_jpeg_dicom(rgb=SMALL),
    dicom_files.to_bytes(dicom_files.make_dataset(rgb=SMALL)),
]


@pytest.mark.parametrize("sample", SAMPLES, ids=[*FORMATS, "JPEG DICOM", "DICOM"])
@pytest.mark.filterwarnings("ignore")
@given(changes=st.dictionaries(st.integers(0, 1000), st.integers(0, 255), max_size=6))
def test_a_corrupt_file_is_decoded_or_rejected_but_never_crashes(sample, changes):
    data = bytearray(sample)
    for index, value in changes.items():
        data[index % len(data)] = value

    with suppress(UnreadableError, NotAPhotographError):
        assert isinstance(read_header(bytes(data)), Header)
        assert read_photograph(bytes(data)).rgb.dtype == np.uint8


def test_a_fingerprint_survives_compression_but_not_a_new_photograph():
    rgb = photographs.make_photograph()
    original = compute_fingerprint(from_array(rgb))

    assert is_same_image(
        original, compute_fingerprint(read_photograph(encode_image(rgb, "JPEG", quality=50)))
    )
    assert not is_same_image(original, compute_fingerprint(from_array(np.roll(rgb, 3, axis=1))))
    assert not is_same_image(
        original, compute_fingerprint(from_array(cv2.resize(rgb, (1280, 1280))))
    )


def test_a_jpeg_imports_no_library_of_another_format():
    script = (
        "import sys; from opticdisc.shared.images import decode, header_reader;"
        "data = sys.stdin.buffer.read(); header_reader.read_header(data);"
        "decode.read_photograph(data); "
        "print('pydicom' in sys.modules or 'tifffile' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], input=SAMPLES[0], capture_output=True)

    assert process.stdout.strip() == b"False"
