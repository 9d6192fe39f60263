"""Decoding the first frame of a DICOM image to RGB."""

import struct
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, pixel_array

from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images import containers, formats, jpeg, jpeg_2000, samples, ybr
from opticdisc.shared.images.dicom_encoding import get_frame_count, is_compressed
from opticdisc.shared.images.dicom_header import get_text
from opticdisc.shared.images.jpeg_header import (
    JPEG_LS_FRAME,
    LOSSLESS_FRAME,
    FrameHeader,
    read_frame_header,
)

_CODESTREAM_SYNTAXES = (
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    *uid.JPEGLSTransferSyntaxes,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
TRANSFER_SYNTAXES = (
    *_CODESTREAM_SYNTAXES,
    uid.RLELossless,
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
)
_YBR_MODELS = ("YBR_FULL", "YBR_FULL_422")
# The decoder of JPEG 2000 undoes YBR_RCT and YBR_ICT itself.
_COLOUR_MODELS = ("RGB", *_YBR_MODELS, "YBR_RCT", "YBR_ICT", "PALETTE COLOR", "MONOCHROME2")
# Adobe's segment with transform 0, which tells a JPEG decoder that the samples are RGB already.
_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


def extract_frame(dataset: Dataset) -> bytes:
    """Return the first compressed frame; empty if the pixels are uncompressed."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in TRANSFER_SYNTAXES:
        name = syntax.name if syntax.keyword else "a private transfer syntax"
        raise UnreadableError(f"{name} is not supported; export it uncompressed or as JPEG")
    if not is_compressed(dataset):
        return b""
    frame = get_frame(dataset.PixelData, 0, number_of_frames=get_frame_count(dataset))
    if syntax in _CODESTREAM_SYNTAXES and not formats.detect_codestream(frame):
        raise _make_unknown_encoding_error(dataset, frame)
    return frame


def open_8_bit_lossy_jpeg(dataset: Dataset, frame: bytes) -> tuple[bytes, Any] | None:
    """Return a JPEG that any decoder converts correctly to RGB, and its header; else None."""
    if formats.detect_codestream(frame) != "JPEG":
        return None
    header = read_frame_header(frame)
    if header.marker in (LOSSLESS_FRAME, JPEG_LS_FRAME) or header.bit_depth > 8:
        return None
    image = containers.open_image(frame, "JPEG")
    _check_frame_size(dataset, image.size)
    return _declare_colour_model(dataset, frame, header), image


def decode_frame(dataset: Dataset, frame: bytes) -> tuple[NDArray[Any], int]:
    """Return the 8-bit pixels of anything but an 8-bit lossy JPEG, and their reduction.

    The frame's own signature selects the decoder, since TransferSyntaxUID may name another codec.
    """
    colour_model = dataset.PhotometricInterpretation
    if colour_model not in _COLOUR_MODELS:
        raise UnreadableError("its DICOM colour model is not supported; export it as RGB")
    reduction, decodes_to_rgb = 1, False
    codestream_format = formats.detect_codestream(frame)
    if codestream_format == "JPEG":
        stored, decodes_to_rgb = _decode_jpeg(dataset, frame)
    elif codestream_format == "JPEG 2000":
        image = containers.open_image(frame, "JPEG 2000")
        _check_frame_size(dataset, image.size)
        stored, reduction = jpeg_2000.decode_samples(frame, image)
        decodes_to_rgb = jpeg_2000.has_colour_transform(frame)
    elif is_compressed(dataset):
        stored = _decode_rle(dataset, frame)
    else:
        stored = pixel_array(dataset, index=0, raw=True, view_only=True)
    if colour_model == "PALETTE COLOR":
        rgb = samples.convert_in_bands(lambda band: apply_color_lut(band, dataset), stored)
        return samples.to_8_bits(rgb), reduction
    rgb = samples.to_8_bits(stored, dataset.BitsStored if dataset.BitsStored < 16 else None)
    if colour_model in _YBR_MODELS and not ybr.is_rgb_already(rgb, default=decodes_to_rgb):
        rgb = ybr.convert_to_rgb(rgb)
    return rgb, reduction


def _make_unknown_encoding_error(dataset: Dataset, frame: bytes) -> UnreadableError:
    if not any(frame[:64]):
        return formats.make_truncated_error()
    is_zeiss = "ZEISS" in get_text(dataset, "Manufacturer").upper()
    cause = (
        "it appears to be scrambled in Zeiss's proprietary vendor encoding"
        if is_zeiss
        else "it is in a proprietary vendor encoding, or corrupt"
    )
    return UnreadableError(
        f"the pixel data is not the codestream that TransferSyntaxUID states: {cause}; "
        "export it from the vendor's software as standard DICOM or JPEG"
    )


def _declare_colour_model(dataset: Dataset, frame: bytes, header: FrameHeader) -> bytes:
    """A lossy JPEG's own markers override the DICOM header. Without any, decoders assume YCbCr."""
    if dataset.PhotometricInterpretation == "RGB" and not header.declares_colour_model:
        return frame[:2] + _RGB_MARKER + frame[2:]
    return frame


def _check_frame_size(dataset: Dataset, size_px: tuple[int, int]) -> None:
    if size_px != (dataset.Columns, dataset.Rows):
        raise UnreadableError("the DICOM header and its picture differ in size; export it again")


def _decode_jpeg(dataset: Dataset, frame: bytes) -> tuple[NDArray[Any], bool]:
    """Decode JPEG-LS, lossless or 12-bit JPEG. Also return whether the decoder converted to RGB."""
    # Check the frame header first, because the decoders allocate the size that it declares.
    header = read_frame_header(frame)
    _check_frame_size(dataset, header.size_px)
    sample_bytes = 2 if header.bit_depth > 8 else 1
    formats.check_size(*header.size_px, header.component_count * sample_bytes, len(frame))
    if header.marker == JPEG_LS_FRAME:
        return imagecodecs.jpegls_decode(frame), False
    if frame.rfind(containers.END_OF_JPEG, header.scan_offset) < 0:
        raise formats.make_truncated_error()
    jpeg.check_scan_count(frame, header.scan_offset)
    if header.marker != LOSSLESS_FRAME:
        return imagecodecs.jpeg8_decode(_declare_colour_model(dataset, frame, header)), True
    # The same colour space on both sides returns the samples as stored, whatever the markers say.
    space = "RGB" if header.component_count == 3 else None
    return imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space), False


def _decode_rle(dataset: Dataset, frame: bytes) -> NDArray[Any]:
    """Unpack each byte plane (PS3.5 annex G). At 800 x 600 Pillow takes 7 ms, pydicom 91 ms."""
    rows, columns = dataset.Rows, dataset.Columns
    plane_count, *starts = struct.unpack_from("<16I", frame)
    sample_bytes = dataset.BitsAllocated // 8
    if plane_count != dataset.SamplesPerPixel * sample_bytes:
        raise ValueError(f"{plane_count} RLE segments, expected SamplesPerPixel * {sample_bytes}")
    planes = np.zeros((rows, columns, plane_count), np.uint8)
    for index, start in enumerate(starts[:plane_count]):
        plane = Image.frombytes("L", (rows * columns, 1), frame[start:], "packbits", "L")
        planes[:, :, index] = np.asarray(plane).reshape(rows, columns)
    stored = planes.view(f">u{sample_bytes}")
    return stored if dataset.SamplesPerPixel > 1 else stored[:, :, 0]
