"""The records that pass between the stages.

Points are (x, y): x to the right, y down, and the top left pixel's centre at (0, 0).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

# The store imports these records, and a command that only counts rows needs no NumPy.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# (rows, columns, 3) of uint8, in the order red, green, blue.
type Rgb = NDArray[Any]
# (N, 2) points of a closed polygon; the last point does not repeat the first.
type Contour = NDArray[np.floating[Any]]

CROP_SIZE_PX = 192
# A crop is scaled to about this disc diameter, for every camera.
CROP_DISC_DIAMETER_PX = 96


class ImageWarning(StrEnum):
    """A property of the header, format or pixels that makes a review of the CDR necessary."""

    # The header's laterality is both eyes.
    BOTH_EYES = "both_eyes"
    # The header names a wide-field class or a scanning laser device.
    WIDE_FIELD = "wide_field"
    # The file holds at most 256 colours, or fewer than 8 bits of each.
    FEW_COLOURS = "few_colours"
    # The file has several pages or frames that differ, and only the first was read.
    MULTIPLE_IMAGES = "several_pictures"
    TWO_LASERS = "two_lasers"
    FALSE_COLOURS = "false_colours"
    # The contrast was equalised, as by CLAHE.
    ENHANCED = "enhanced"
    # The image is rotated by 90 degrees.
    ROTATED = "turned"


@dataclass(frozen=True, kw_only=True)
class Photograph:
    """A decoded photograph, with its orientation applied.

    A large one is decoded at 1 / `reduction` of its size: each pixel of `rgb` is then the mean
    of a square of `reduction` pixels, counted from the top left.
    """

    rgb: Rgb
    width_px: int
    height_px: int
    reduction: int = 1
    warnings: frozenset[ImageWarning] = frozenset()


@dataclass(frozen=True, kw_only=True)
class CropTransform:
    """The transform between crop pixels and photograph pixels."""

    # The photograph's coordinates of the crop's point (0, 0).
    origin_x_px: float
    origin_y_px: float
    # Photograph pixels per crop pixel.
    scale: float

    def to_photograph(self, points_xy_px: Contour) -> Contour:
        return points_xy_px * self.scale + (self.origin_x_px, self.origin_y_px)

    def to_crop(self, points_xy_px: Contour) -> Contour:
        return (points_xy_px - (self.origin_x_px, self.origin_y_px)) / self.scale


@dataclass(frozen=True, kw_only=True)
class Crop:
    """The square around the disc that is the input of every method.

    Pixels outside the field of view are inpainted, so the field's border adds no edges.
    """

    rgb: Rgb
    transform: CropTransform


@dataclass(frozen=True, kw_only=True)
class PreparedImage:
    """The output of the `prepare` stage. Later stages read no other pixels."""

    # None for an ungradable photograph, which has a `rejection_reason` for clinic staff.
    crop: Crop | None
    rejection_reason: str = ""
    # A thumbnail of the whole photograph.
    preview_jpeg: bytes
    # The crop's region at a higher resolution, for display.
    detail_jpeg: bytes | None = None
    # The crop is `detail_jpeg` at half its size. It needs a separate, inpainted JPEG only if it
    # contains the field's border.
    crop_jpeg: bytes | None = None
    # Scalar image features, for the uncertainty model.
    signals: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Segmentation:
    """One method's output: in crop pixels from `segment`, in photograph pixels once stored."""

    disc: Contour
    # From 0 to 1; comparable only within one method.
    confidence: float
    cup: Contour | None = None
    # The method's scalar features, for the uncertainty model.
    signals: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrainingExample:
    """A crop with its reference contours in crop pixels, for a method's `fit`."""

    rgb: Rgb
    disc: Contour
    cup: Contour | None
    # The source dataset, so that training can balance large and small datasets.
    set_name: str
