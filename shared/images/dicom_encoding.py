"""Correcting a DICOM header that misstates how its pixel data is encoded, where that is certain."""

import math

from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images import formats
from opticdisc.shared.images.dicom_header import get_text

_ITEM_TAG = b"\xfe\xff\x00\xe0"
_UNDEFINED_LENGTH = 0xFFFFFFFF
# One syntax stands for each family: the decoder takes the exact process from the frame.
_SYNTAX_BY_FORMAT = {"JPEG": uid.JPEGBaseline8Bit, "JPEG 2000": uid.JPEG2000}


def reconcile_encoding(dataset: Dataset) -> None:
    """Call this before anything reads PixelData, which discards the element's declared length."""
    declared_bytes = getattr(dataset.get_item("PixelData"), "length", _UNDEFINED_LENGTH)
    if not dataset.get("PixelData") or "Rows" not in dataset:
        return
    colour_model = get_text(dataset, "PhotometricInterpretation").upper()
    dataset.PhotometricInterpretation = colour_model or (
        "RGB" if dataset.get("SamplesPerPixel") == 3 else ""
    )
    if declared_bytes in (len(dataset.PixelData), _UNDEFINED_LENGTH):
        _reconcile_encapsulation(dataset)
        _reconcile_subsampling(dataset)
    _reconcile_samples_per_pixel(dataset)


def is_compressed(dataset: Dataset) -> bool:
    return dataset.file_meta.TransferSyntaxUID not in uid.UncompressedTransferSyntaxes


def is_encapsulated(dataset: Dataset) -> bool:
    return bool(dataset.PixelData.startswith(_ITEM_TAG))


def get_frame_count(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _has_native_length(dataset: Dataset, samples_per_pixel: int) -> bool:
    """Whether PixelData is as long as uncompressed frames are, with or without a padding byte."""
    factors = (dataset.get(keyword) or 0 for keyword in ("Rows", "Columns", "BitsAllocated"))
    expected_bytes = get_frame_count(dataset) * samples_per_pixel * math.prod(factors) // 8
    return len(dataset.PixelData) - expected_bytes in (0, 1)


def _reconcile_encapsulation(dataset: Dataset) -> None:
    """Some exporters store a bare codestream, or change the pixels but not the transfer syntax."""
    pixels, meta = dataset.PixelData, dataset.file_meta
    if not is_encapsulated(dataset):
        codestream_format = formats.detect_codestream(pixels)
        is_native = any(_has_native_length(dataset, count) for count in (1, 2, 3))
        if is_native and not is_compressed(dataset):
            return
        if is_native and not codestream_format:
            meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        elif get_frame_count(dataset) == 1 and (codestream_format or is_compressed(dataset)):
            dataset.PixelData = pixels = encapsulate([pixels], has_bot=False)
    if is_encapsulated(dataset) and not is_compressed(dataset):
        # The first fragment follows two item headers and the offset table.
        start = 16 + int.from_bytes(pixels[4:8], "little")
        if codestream_format := formats.detect_codestream(pixels[start : start + 16]):
            meta.TransferSyntaxUID = _SYNTAX_BY_FORMAT[codestream_format]


def _reconcile_subsampling(dataset: Dataset) -> None:
    """The length of uncompressed pixels shows whether the chroma is subsampled."""
    if is_compressed(dataset) or dataset.get("SamplesPerPixel") != 3:
        return
    colour_model = dataset.PhotometricInterpretation
    if colour_model == "YBR_FULL_422" and _has_native_length(dataset, 3):
        dataset.PhotometricInterpretation = "YBR_FULL"
    elif colour_model == "YBR_FULL" and _has_native_length(dataset, 2):
        dataset.PhotometricInterpretation = "YBR_FULL_422"


def _reconcile_samples_per_pixel(dataset: Dataset) -> None:
    """Some exporters write colour under SamplesPerPixel 1."""
    if dataset.get("SamplesPerPixel") != 1:
        return
    is_colour = dataset.PhotometricInterpretation.startswith(("RGB", "YBR"))
    if is_compressed(dataset):
        if is_colour:
            dataset.SamplesPerPixel, dataset.PlanarConfiguration = 3, 0
        return
    pixel_count = get_frame_count(dataset) * dataset.Rows * dataset.Columns
    one_sample_bytes = pixel_count * dataset.BitsAllocated // 8
    has_three_samples = _has_native_length(dataset, 3)
    if has_three_samples and is_colour and dataset.get("PlanarConfiguration") is not None:
        dataset.SamplesPerPixel = 3
        _reconcile_subsampling(dataset)
    elif has_three_samples or (is_colour and len(dataset.PixelData) > one_sample_bytes + 1):
        raise UnreadableError(
            "the DICOM header contradicts the picture: SamplesPerPixel is 1, but the file holds "
            "three samples for each pixel; export it again"
        )
