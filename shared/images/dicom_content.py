"""Classifying a DICOM object by its header: a colour fundus photograph, or something else."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

from opticdisc.shared.domain.records import ImageWarning
from opticdisc.shared.errors import NotAPhotographError
from opticdisc.shared.images import containers, devices, dicom_subject
from opticdisc.shared.images.dicom_encoding import get_frame_count, is_compressed
from opticdisc.shared.images.dicom_header import (
    MODEL_NAME,
    get_sequence_texts,
    get_text,
    normalise_term,
)

_WIDE_FIELD_CLASSES = (
    uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage,
    uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage,
)
_PHOTOGRAPH_CLASSES = (
    uid.OphthalmicPhotography8BitImageStorage,
    uid.OphthalmicPhotography16BitImageStorage,
    uid.VLPhotographicImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
    *_WIDE_FIELD_CLASSES,
)
# A Secondary Capture keeps the modality of what it shows.
_OTHER_MODALITIES = frozenset(
    {"CR", "CT", "DOC", "DX", "ES", "MG", "MR", "NM", "OAM", "OCT", "OPM", "OPT", "OPV", "PT", "US"}
)
_RED_FREE, _INFRARED, _ANGIOGRAM = "a red-free picture", "an infrared picture", "an angiogram"
# Values of ImageType or SeriesDescription, in capital letters alone.
_ONE_CHANNEL_TYPES = {
    **dict.fromkeys(("REDFREE", "RF"), _RED_FREE),
    **dict.fromkeys(("RED", "GREEN", "BLUE"), "a picture in light of one colour"),
    **dict.fromkeys(("INFRARED", "NEARINFRARED", "IR", "NIR"), _INFRARED),
    **dict.fromkeys(
        ("AUTOFLUORESCENCE", "FUNDUSAUTOFLUORESCENCE", "AF", "FAF", "BAF"),
        "an autofluorescence picture",
    ),
    **dict.fromkeys(
        ("FA", "FFA", "FLUORESCEIN", "FLUORESCEINANGIOGRAPHY", "ICG", "ICGA"), _ANGIOGRAM
    ),
}
# Code sequences, and the code meanings that indicate one channel (PS3.16, CID 4200 to 4206). An
# infrared filter is not among them: colour cameras have one to block infrared.
_ONE_CHANNEL_CODES = {
    "ContrastBolusAgentSequence": {"FLUORESCEIN": _ANGIOGRAM, "INDOCYANINEGREEN": _ANGIOGRAM},
    "LightPathFilterTypeStackCodeSequence": {"GREENOPTICALFILTER": _RED_FREE},
    "ChannelDescriptionCodeSequence": {"REDFREE": _RED_FREE, "INFRARED": _INFRARED},
}
# Fundus cameras show 20 to 60 degrees.
_MAX_FIELD_DEGREES = 75
_MAX_FRAMES_COMPARED = 1000


def check_is_photograph(dataset: Dataset) -> None:
    sop_class = _get_sop_class(dataset)
    if sop_class == uid.MediaStorageDirectoryStorage:
        raise NotAPhotographError("not a photograph: a DICOMDIR, the index of an export")
    if get_text(dataset, "ManufacturerModelName") == MODEL_NAME:
        raise NotAPhotographError("not a photograph: a result that opticdisc made")
    # A manufacturer's private SOP class has no keyword, and is classified by its pixels.
    if sop_class.keyword and sop_class not in _PHOTOGRAPH_CLASSES:
        name = sop_class.name.removesuffix(" Storage")
        raise NotAPhotographError(f"not a colour photograph of the fundus: a DICOM {name}")
    if (modality := get_text(dataset, "Modality")) in _OTHER_MODALITIES:
        raise NotAPhotographError(
            f"not a colour photograph of the fundus: its modality is {modality}"
        )
    if (subject := dicom_subject.detect_other_subject(dataset)) and subject.is_conclusive:
        raise subject.to_error()
    if name := _get_one_channel_type(dataset):
        raise NotAPhotographError(f"not a colour photograph: its header says that it is {name}")
    is_monochrome = get_text(dataset, "PhotometricInterpretation").startswith("MONOCHROME")
    if is_monochrome and not _has_colour_jpeg(dataset):
        raise NotAPhotographError("not a colour photograph: the picture is grey")
    if sop_class and not sop_class.keyword and "Rows" not in dataset:
        raise NotAPhotographError("not a photograph: a private DICOM object with no picture")


def detect_warnings(dataset: Dataset) -> set[ImageWarning]:
    image_warnings = devices.detect_warnings(
        get_text(dataset, "Manufacturer"),
        get_text(dataset, "ManufacturerModelName"),
        *_get_code_meanings(dataset, "AcquisitionDeviceTypeCodeSequence"),
    )
    if (get_text(dataset, "ImageLaterality") or get_text(dataset, "Laterality")).upper() == "B":
        image_warnings.add(ImageWarning.BOTH_EYES)
    if _is_wide_field(dataset):
        image_warnings.add(ImageWarning.WIDE_FIELD)
    if get_text(dataset, "PhotometricInterpretation") == "PALETTE COLOR":
        image_warnings.add(ImageWarning.FEW_COLOURS)
    if _has_differing_frames(dataset):
        image_warnings.add(ImageWarning.MULTIPLE_IMAGES)
    return image_warnings


def _get_sop_class(dataset: Dataset) -> uid.UID:
    return uid.UID(
        get_text(dataset.file_meta, "MediaStorageSOPClassUID") or get_text(dataset, "SOPClassUID")
    )


def _get_image_types(dataset: Dataset) -> list[str]:
    return [normalise_term(value) for value in get_text(dataset, "ImageType").split("\\")]


def _get_code_meanings(dataset: Dataset, keyword: str) -> list[str]:
    return get_sequence_texts(dataset, keyword, "CodeMeaning")


def _get_one_channel_type(dataset: Dataset) -> str:
    """Return the type of single-channel image; empty if the header states colour or no type."""
    image_types = _get_image_types(dataset)
    if not {"COLOR", "COLOUR"}.isdisjoint(image_types):
        return ""
    for term in (*image_types, normalise_term(get_text(dataset, "SeriesDescription"))):
        if term in _ONE_CHANNEL_TYPES:
            return _ONE_CHANNEL_TYPES[term]
    for keyword, types_by_meaning in _ONE_CHANNEL_CODES.items():
        meanings = [normalise_term(meaning) for meaning in _get_code_meanings(dataset, keyword)]
        if meanings and all(meaning in types_by_meaning for meaning in meanings):
            return types_by_meaning[meanings[0]]
    return ""


def _has_colour_jpeg(dataset: Dataset) -> bool:
    """Whether the frame is a three-channel JPEG, although the header states monochrome."""
    with suppress(Exception):
        if dataset.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit:
            return containers.open_image(next(_iterate_frames(dataset)), "JPEG").mode == "RGB"
    return False


def _is_wide_field(dataset: Dataset) -> bool:
    with suppress(ValueError):
        if float(get_text(dataset, "HorizontalFieldOfView")) > _MAX_FIELD_DEGREES:
            return True
    return (
        _get_sop_class(dataset) in _WIDE_FIELD_CLASSES
        or "MONTAGE" in _get_image_types(dataset)
        # An image from two lasers leaves its third sample empty.
        or get_text(dataset, "SamplesPerPixelUsed") == "2"
    )


def _iterate_frames(dataset: Dataset) -> Iterator[bytes]:
    frame_count, pixels = get_frame_count(dataset), dataset.PixelData
    if is_compressed(dataset):
        return generate_frames(pixels, number_of_frames=frame_count)
    frame_bytes = len(pixels) // frame_count
    return (pixels[index * frame_bytes : (index + 1) * frame_bytes] for index in range(frame_count))


def _has_differing_frames(dataset: Dataset) -> bool:
    if get_frame_count(dataset) == 1:
        return False
    frames = _iterate_frames(dataset)
    first = next(frames)
    return any(frame != first for frame in islice(frames, _MAX_FRAMES_COMPARED))
