"""Converting a supplied cup mask to a contour, and validating it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.errors import NotAPhotographError, OpticDiscError, UnreadableError
from opticdisc.shared.images import containers, decode, formats, jpeg, mask_colours, samples

RIM, CUP = 128, 255
# A supplied cup may cross the disc's edge a little, and is clipped to the disc. With more than this
# fraction outside, clipping would give a false ratio near 1.
_MAX_OUTSIDE_FRACTION = 0.5
_MIN_CONNECTED_FRACTION = 0.9


class CupError(OpticDiscError):
    """A mask that cannot be this photograph's cup."""


@dataclass(frozen=True, kw_only=True)
class SuppliedCup:
    contour: Contour
    # The size of the mask, which must be the photograph's size.
    width_px: int
    height_px: int


def read_mask(source: bytes | NDArray[Any]) -> NDArray[Any]:
    """Return the labels of a file or an array as uint8, with its orientation applied.

    Two colours, one inside the other, become RIM and CUP.
    """
    if isinstance(source, bytes):
        file_format = formats.detect_format(source)
        mask = _decode_mask(source, file_format)
    else:
        file_format, mask = None, _convert_array(source)
    if mask.ndim == 3:
        colours = samples.to_8_bits(mask)
        if (regions := mask_colours.split_rim_and_cup(colours)) is not None:
            rim, cup = regions
            return np.where(cup, np.uint8(CUP), rim * np.uint8(RIM))
        mask = np.maximum.reduce([mask[:, :, channel] for channel in range(3)])
    if mask.dtype != np.uint8:
        mask = np.ceil(mask / 257 if mask.max() > CUP else mask).astype(np.uint8)
    if file_format == "JPEG":
        # Compression perturbs the levels; quantise each pixel to the nearest label.
        has_rim = np.count_nonzero(abs(mask.astype(int) - RIM) < 16) > 0.1 * np.sum(mask > RIM / 2)
        is_cup = mask > (191 if has_rim else 127)
        mask = np.where(is_cup, np.uint8(CUP), (has_rim & (mask > 63)) * np.uint8(RIM))
    return mask


def _convert_array(source: Any) -> NDArray[Any]:
    """Accept booleans, integers, or floats from 0 to 1."""
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise UnreadableError(
            f"an array of shape {array.shape} is no mask; give it as (rows, columns)"
        )
    if array.dtype.kind not in "buif" or not array.min() >= 0 or array.max() >= 2**16:
        raise UnreadableError("the array has values that are negative, missing or too large")
    if array.dtype.kind == "f" and array.max() <= 1:
        array = np.rint(array * CUP)
    array = array[:, :, :3] if array.ndim == 3 else array
    return np.ascontiguousarray(array, np.uint8 if array.max() <= CUP else np.uint16)


def _decode_mask(data: bytes, file_format: formats.Format) -> NDArray[Any]:
    """Return oriented labels as (rows, columns), or colours as (rows, columns, 3)."""
    if file_format == "DICOM":
        raise UnreadableError("a mask cannot be DICOM; save it as PNG")
    if file_format == "TIFF":
        # Imported here: tifffile takes 24 ms to import.
        from opticdisc.shared.images.tiff import TiffImage

        tiff = TiffImage(data)
        with formats.translate_errors(file_format, tiff.pixel_count):
            return tiff.decode(transparent_as_black=True)
    image = containers.open_image(data, file_format)
    with formats.translate_errors(file_format, image.width * image.height):
        if file_format == "JPEG":
            mask = jpeg.decode_rgb(data, image.size)
        elif image.mode in ("P", "PA", "LA", "RGBA", "CMYK"):
            colours = np.asarray(image.convert("RGBA"))
            mask = colours[:, :, :3] * (colours[:, :, 3:] > 0)
        else:
            mask = np.asarray(image.convert("L") if image.mode == "1" else image)
        return samples.apply_orientation(mask, decode.read_orientation(image))


def read_cup(source: bytes | NDArray[Any]) -> SuppliedCup:
    """Non-zero is cup, or 255 in a mask that also marks the rim with 128."""
    try:
        mask = read_mask(source)
    except (UnreadableError, NotAPhotographError) as error:
        raise CupError(f"the cup mask cannot be read: {error}") from error
    cup = _select_cup_pixels(mask)
    _check_border_empty(cup)
    contour = geometry.trace_contour(cup)
    if contour is None:
        raise CupError("the cup mask is empty; mark the cup with any value but 0")
    marked_px2, enclosed_px2 = np.count_nonzero(cup), geometry.get_area_px2(contour)
    if enclosed_px2 < _MIN_CONNECTED_FRACTION * marked_px2:
        raise CupError("the cup mask is in several pieces; mark the cup alone")
    if marked_px2 < _MIN_CONNECTED_FRACTION * enclosed_px2:
        raise CupError("the cup mask is a ring, as a rim is; mark the cup alone, filled")
    return SuppliedCup(
        contour=geometry.resample_contour(contour, 2 * geometry.CONTOUR_POINT_COUNT).astype(
            np.float32
        ),
        width_px=mask.shape[1],
        height_px=mask.shape[0],
    )


def _select_cup_pixels(mask: NDArray[Any]) -> NDArray[np.bool_]:
    marked = mask > 0
    counts = np.bincount(mask[marked], minlength=CUP + 1)
    if not counts.any():
        return marked
    if counts[RIM] == counts.sum():
        raise CupError("the cup mask holds only 0 and 128, a disc with no cup; mark the cup 255")
    # The soft edge of a resized mask has many values, and few pixels of each.
    main_values = np.flatnonzero(counts > 0.05 * counts.sum()).tolist()
    if counts[CUP] and (RIM in main_values or np.flatnonzero(counts).tolist() == [RIM, CUP]):
        return mask > (RIM + CUP) // 2
    if np.count_nonzero(counts) == 2 or len(main_values) > 1:
        _check_border_empty(marked)
        # In a mask of 0, 1 and 2, treating every label as cup would give a ratio of 1.
        raise CupError(
            "the cup mask has several labels; mark the cup alone, or the rim 128 and the cup 255"
        )
    return mask > mask.max() // 2


def _check_border_empty(marked: NDArray[np.bool_]) -> None:
    if marked[[0, -1]].any() or marked[:, [0, -1]].any():
        raise CupError(
            "the cup mask touches the frame, as an inverted one does; make the background 0"
        )


def check_cup(cup: SuppliedCup, width_px: int, height_px: int, disc: Contour) -> None:
    """Raise CupError unless the mask fits a photograph of this size with this disc."""
    if (cup.width_px, cup.height_px) != (width_px, height_px):
        raise CupError(
            f"the cup mask is {cup.width_px} x {cup.height_px} pixels and the photograph "
            f"{width_px} x {height_px}; give a mask of the photograph's size"
        )
    cup_px2, disc_px2 = geometry.get_area_px2(cup.contour), geometry.get_area_px2(disc)
    overlap = geometry.compute_iou_matrix([cup.contour, disc])[0, 1]
    inside_px2 = overlap * (cup_px2 + disc_px2) / (1 + overlap)
    if inside_px2 < (1 - _MAX_OUTSIDE_FRACTION) * cup_px2:
        raise CupError(
            "the cup mask lies mostly outside the disc; check that it belongs to this photograph"
        )
    if geometry.get_height_px(cup.contour) >= geometry.get_height_px(disc):
        raise CupError(
            "the cup mask is as tall as the whole disc; check that it marks the cup, not the disc"
        )
