"""Decoding a file or an array to an oriented colour photograph at its working size."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from opticdisc.shared.domain.records import ImageWarning, Photograph
from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images import colour, containers, devices, formats, jpeg, jpeg_2000, samples
from opticdisc.shared.images.samples import DEFAULT_ORIENTATION, Orientation

# A file that cannot be decoded gets its reason in the results, so OpenCV need not print one.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)

_AS_STORED_RGB = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | cv2.IMREAD_ANYDEPTH
# OpenCV's own limit.
_MAX_WEBP_BYTES = 64 * 2**20
_FINGERPRINT_SIDE_PX = 48
# Saving as JPEG at quality 50 changes no cell by this much. A new photograph of the eye does.
_MAX_CELL_DIFFERENCE = 6


def read_photograph(data: bytes) -> Photograph:
    """Decode a file of any `formats.Format`, identified by its content."""
    file_format = formats.detect_format(data)
    if file_format == "DICOM":
        photograph, warnings = _read_dicom(data)
    elif file_format == "TIFF":
        photograph, warnings = _read_tiff(data)
    else:
        image = containers.open_image(data, file_format)
        with formats.translate_errors(file_format, image.width * image.height):
            warnings = _detect_warnings(image)
            photograph = _read_image(data, file_format, image)
    colour.check_is_colour(photograph.rgb)
    return replace(photograph, warnings=frozenset(warnings))


def from_array(array: NDArray[Any]) -> Photograph:
    """Accept (rows, columns, 3 or 4) RGB: uint8, uint16, or floats from 0 to 1. Ignore alpha."""
    photograph = _from_samples(np.asarray(array))
    colour.check_is_colour(photograph.rgb)
    return photograph


def _from_samples(array: NDArray[Any]) -> Photograph:
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or array.shape[2] > 4:
        raise UnreadableError(
            f"an array of shape {array.shape} is no picture; give it as (rows, columns, 3)"
        )
    height_px, width_px, channels = array.shape
    formats.check_size(width_px, height_px)
    if channels >= 3:
        rgb = samples.to_8_bits(array[:, :, :3])
    else:
        rgb = cv2.cvtColor(samples.to_8_bits(array[:, :, 0]), cv2.COLOR_GRAY2RGB)
    reduction = samples.choose_reduction(width_px, height_px)
    rgb = np.ascontiguousarray(samples.reduce_image(rgb, reduction))
    return Photograph(rgb=rgb, width_px=width_px, height_px=height_px, reduction=reduction)


def compute_fingerprint(photograph: Photograph) -> bytes:
    """Return about 2 KB by which `is_same_image` recognises the image after recompression."""
    side_px = _FINGERPRINT_SIDE_PX
    # The mean of 64 points in each cell is close enough, and costs a tenth of the full mean.
    points = cv2.resize(photograph.rgb, (8 * side_px,) * 2, interpolation=cv2.INTER_NEAREST)
    thumbnail = samples.reduce_image(cv2.extractChannel(points, 1), 8)
    size = np.array([photograph.width_px, photograph.height_px], "<u4")
    return zlib.compress(size.tobytes() + thumbnail.tobytes(), 1)


def is_same_image(first: bytes, second: bytes) -> bool:
    """Compare two fingerprints. Images of different sizes differ: contours would not transfer."""
    first, second = zlib.decompress(first), zlib.decompress(second)
    cells = [np.frombuffer(data, np.uint8, offset=8).astype(int) for data in (first, second)]
    return first[:8] == second[:8] and np.abs(cells[0] - cells[1]).max() <= _MAX_CELL_DIFFERENCE


def read_orientation(image: Image.Image) -> Orientation:
    tag_value = _read_exif(image).get(ExifTags.Base.Orientation, 1)
    return samples.ORIENTATIONS.get(tag_value, DEFAULT_ORIENTATION)


def _read_exif(image: Image.Image) -> Mapping[int, Any]:
    tags = (ExifTags.Base.Orientation, ExifTags.Base.Make, ExifTags.Base.Model)
    try:
        # A PNG's own getexif would decode the whole image, to reach any EXIF stored after it.
        exif = Image.Image.getexif(image)
        return {tag: exif[tag] for tag in tags if tag in exif}
    except Exception:  # Viewers ignore broken EXIF too.
        return {}


def _detect_warnings(image: Any) -> set[ImageWarning]:
    exif = _read_exif(image)
    warnings = devices.detect_warnings(exif.get(ExifTags.Base.Make), exif.get(ExifTags.Base.Model))
    is_16_bit_bmp = image.format == "BMP" and image.tile[0].args[0] in ("BGR;15", "BGR;16")
    if image.mode in ("P", "PA") or is_16_bit_bmp:
        warnings.add(ImageWarning.FEW_COLOURS)
    if getattr(image, "is_animated", False):
        warnings.add(ImageWarning.MULTIPLE_IMAGES)
    return warnings


def _read_image(data: bytes, file_format: formats.Format, image: Any) -> Photograph:
    orientation = read_orientation(image)
    if file_format == "JPEG":
        return _read_jpeg(data, image, orientation)
    if file_format == "JPEG 2000":
        size_px = image.size  # Decoding at a reduced size changes it.
        return _from_decoded(*jpeg_2000.decode_samples(data, image), size_px=size_px)
    if file_format == "GIF":
        return _from_samples(np.asarray(image.convert("RGB")))
    if file_format == "WebP" and len(data) > _MAX_WEBP_BYTES:
        raise UnreadableError(
            f"the WebP file is over the limit of {_MAX_WEBP_BYTES // 2**20} MB; export it smaller"
        )
    decoded = cv2.imdecode(np.frombuffer(data, np.uint8), _AS_STORED_RGB)
    if decoded is None:
        raise ValueError(f"cv2.imdecode failed on {len(data)} bytes of {file_format}")
    decoded = samples.to_8_bits(decoded)
    return _from_samples(samples.apply_orientation(decoded, orientation))


# pydicom takes 136 ms to import and tifffile 24 ms, so each is imported only for its format.
def _read_tiff(data: bytes) -> tuple[Photograph, set[ImageWarning]]:
    from opticdisc.shared.images.tiff import TiffImage

    tiff = TiffImage(data)
    with formats.translate_errors("TIFF", tiff.pixel_count):
        return _from_samples(tiff.decode()), tiff.detect_warnings()


def _read_dicom(data: bytes) -> tuple[Photograph, set[ImageWarning]]:
    from opticdisc.shared.images import dicom_content, dicom_file, dicom_pixels, dicom_subject, ybr

    dataset = dicom_file.open_photograph(data)
    with formats.translate_errors("DICOM"):
        size_px = dataset.Columns, dataset.Rows
    with formats.translate_errors("DICOM", size_px[0] * size_px[1]):
        warnings = dicom_content.detect_warnings(dataset)
        frame = dicom_pixels.extract_frame(dataset)
        if lossy_jpeg := dicom_pixels.open_8_bit_lossy_jpeg(dataset, frame):
            # DICOM viewers ignore EXIF, and the contours must fit what they show.
            photograph = _read_jpeg(*lossy_jpeg, DEFAULT_ORIENTATION)
        else:
            photograph = _from_decoded(*dicom_pixels.decode_frame(dataset, frame), size_px=size_px)
        photograph = replace(photograph, rgb=ybr.correct_decoded(photograph.rgb))
    subject = dicom_subject.detect_other_subject(dataset)
    if subject and not colour.may_show_fundus(photograph.rgb):
        raise subject.to_error()
    return photograph, warnings


def _read_jpeg(data: bytes, image: Any, orientation: Orientation) -> Photograph:
    if "progressive" in image.info:
        jpeg.check_scan_count(data, header_bytes=image.fp.tell())
    columns, rows = image.size
    reduction = samples.choose_reduction(columns, rows)
    reverses_rows, reverses_columns, transposes = orientation
    if (reverses_rows and rows % reduction) or (reverses_columns and columns % reduction):
        # The decoder's blocks would not start at the oriented image's top left.
        return _from_samples(
            samples.apply_orientation(jpeg.decode_rgb(data, image.size), orientation)
        )
    rgb = jpeg.decode_rgb(data, image.size, reduction)
    rgb = samples.apply_orientation(rgb[: rows // reduction, : columns // reduction], orientation)
    width_px, height_px = (rows, columns) if transposes else (columns, rows)
    return Photograph(rgb=rgb, width_px=width_px, height_px=height_px, reduction=reduction)


def _from_decoded(decoded: NDArray[Any], reduction: int, *, size_px: tuple[int, int]) -> Photograph:
    """`reduction` is the factor by which the decoder has already reduced an image of `size_px`."""
    if reduction == 1:
        return _from_samples(decoded)
    width_px, height_px = size_px
    return Photograph(rgb=decoded, width_px=width_px, height_px=height_px, reduction=reduction)
