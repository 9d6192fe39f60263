"""PhotographResult the camera's field of view in an image, and sampling square views of it."""

import math
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour, CropTransform, Rgb
from opticdisc.shared.images.samples import halve_image

_THUMBNAIL_LIMIT_PX = 400
# The retina has colour even where it is dark; black, grey and white borders have none.
_BORDER_CHROMA = 6
_BORDER_BRIGHTNESS = 10
# Pixels at the field's edge are mixed with the border.
_INSET_THUMBNAIL_PX = 1.5
# Aspect ratios. A window's title bar is a strip, and no camera's field is.
_STRIP_ELONGATION, _TWO_FIELDS_ELONGATION = 6, 1.55
_MAX_SUBIMAGES = 8
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], float)


class Pyramid:
    """An image pyramid: each level is half the size of the one before."""

    def __init__(self, rgb: Rgb) -> None:
        self.levels = [rgb]
        while max(rgb.shape[:2]) >= _THUMBNAIL_LIMIT_PX and min(rgb.shape[:2]) >= 16:
            rgb = halve_image(rgb)
            self.levels.append(rgb)

    def sample_view(
        self, transform: CropTransform, size_px: int, interpolation: int = cv2.INTER_LINEAR
    ) -> Rgb:
        """Return a square view of the image, anti-aliased; black outside the image."""
        level = min(int(math.log2(max(transform.scale, 1))), len(self.levels) - 1)
        rgb, scale = self.levels[level], transform.scale / 2**level
        origin_px = (
            np.array([transform.origin_x_px, transform.origin_y_px]) + 0.5
        ) / 2**level - 0.5
        left, top = np.maximum(np.floor(origin_px) - 4, 0).astype(int)
        right, bottom = np.maximum(np.ceil(origin_px + scale * size_px) + 4, 0).astype(int)
        window = rgb[top:bottom, left:right]
        if not window.size:
            return np.zeros((size_px, size_px, 3), np.uint8)
        if scale > 1.1:
            window = cv2.GaussianBlur(window, (0, 0), 0.4 * np.sqrt(scale**2 - 1))
        to_window = np.array([[scale, 0, origin_px[0] - left], [0, scale, origin_px[1] - top]])
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(window, to_window, (size_px, size_px), flags=flags)


def make_transform(centre_xy_px: Any, side_px: float, size_px: int) -> CropTransform:
    """Return the transform of a view of `size_px` that shows a square of the image."""
    scale = float(side_px / size_px)
    x_px, y_px = np.asarray(centre_xy_px) - scale * (size_px - 1) / 2
    return CropTransform(origin_x_px=float(x_px), origin_y_px=float(y_px), scale=scale)


def find_field(pyramid: Pyramid) -> Contour | None:
    """Return the convex hull of all foreground regions, or None for a blank image."""
    regions = find_regions(pyramid)
    return merge_hulls(regions) if regions else None


def merge_hulls(regions: list[Contour]) -> Contour:
    if len(regions) == 1:
        return regions[0]
    return cv2.convexHull(np.vstack(regions).astype(np.float32))[:, 0].astype(np.float64)


def find_regions(pyramid: Pyramid) -> list[Contour]:
    """Return the convex hull of each large foreground region."""
    thumbnail = pyramid.levels[-1]
    red, green, blue = cv2.split(thumbnail)
    brightest = cv2.max(cv2.max(red, green), blue)
    chroma = brightest - cv2.min(cv2.min(red, green), blue)
    inside = (chroma > _BORDER_CHROMA) & (brightest > _BORDER_BRIGHTNESS)
    # A border may also have a colour of its own: that of most of the frame's edge.
    edge = np.concatenate([thumbnail[0], thumbnail[-1], thumbnail[:, 0], thumbnail[:, -1]]).T.copy()
    colour = np.median(edge, axis=1)
    differences = edge - colour[:, None]
    is_border = np.abs(differences).max(axis=0) <= 2
    if np.mean(is_border) > 0.6:
        inside &= cv2.inRange(thumbnail, colour - 4, colour + 4) == 0
    contours = _find_components(inside)
    compact = [c for c in contours if _compute_elongation(c[:, 0]) < _STRIP_ELONGATION] or contours
    # A dark or overexposed band can split the field, so all large regions count.
    min_px2 = 0.2 * max(map(cv2.contourArea, compact), default=0)
    return [_compute_hull(c, pyramid) for c in compact if cv2.contourArea(c) > min_px2]


def split_subimages(regions: list[Contour]) -> list[Contour]:
    """Return the regions that may each be a photograph; empty if there is only one."""
    images = []
    for region in regions[:_MAX_SUBIMAGES]:
        elongation = _compute_elongation(region)
        if not _TWO_FIELDS_ELONGATION < elongation < _STRIP_ELONGATION:
            images.append(region)
            continue
        # Adjacent fields form one long region, so split it into roughly square pieces.
        axis = int(np.ptp(region, axis=0).argmax())
        edges_px = np.linspace(region[:, axis].min(), region[:, axis].max(), round(elongation) + 1)
        for low_px, high_px in pairwise(edges_px):
            piece = geometry.resample_contour(region)
            piece[:, axis] = piece[:, axis].clip(low_px, high_px)
            images.append(piece)
    return images if len(images) > 1 else []


def find_retina_patches(pyramid: Pyramid, field: Contour) -> list[Contour]:
    """Return the round, retina-coloured patches that are much smaller than the field."""
    hue, saturation, value = cv2.split(cv2.cvtColor(pyramid.levels[-1], cv2.COLOR_RGB2HSV))
    is_warm = ((hue < 22) | (hue > 170)) & (value > 30)
    patches = []
    # Skin and wood are warm too, but less saturated than most retinas.
    for min_saturation in (150, 110, 60):
        for region in _find_components(is_warm & (saturation > min_saturation)):
            contour = _compute_hull(region, pyramid)
            fraction = geometry.get_area_px2(contour) / geometry.get_area_px2(field)
            if _is_round(contour) and 0.01 < fraction < 0.6:
                patches.append(contour)
    return sorted(patches, key=geometry.get_area_px2, reverse=True)[:_MAX_SUBIMAGES]


def find_enclosing_patch(pyramid: Pyramid, disc: Contour) -> list[Contour]:
    """Return the retina around a disc, if a sharp round edge such as a lens's rim encloses it."""
    thumbnail, scale = cv2.medianBlur(pyramid.levels[-1], 5), 2 ** (len(pyramid.levels) - 1)
    rows, columns = thumbnail.shape[:2]
    centre_xy_px = geometry.get_centre_xy_px(disc)
    seeds = geometry.make_ellipse(centre_xy_px, geometry.get_diameter_px(disc), 0, 6)
    patches = []
    for x, y in np.clip(seeds / scale, 0, (columns - 1, rows - 1)).astype(int).tolist():
        flooded = np.zeros((rows + 2, columns + 2), np.uint8)
        flags = cv2.FLOODFILL_MASK_ONLY | 4
        cv2.floodFill(thumbnail, flooded, (x, y), 0, (6,) * 3, (6,) * 3, flags)
        regions = _find_components(flooded[1:-1, 1:-1] > 0)
        patches += [_compute_hull(region, pyramid) for region in regions]
    enclosing = [patch for patch in patches if geometry.contains_point(patch, centre_xy_px)]
    return sorted(filter(_is_round, enclosing), key=geometry.get_area_px2)[-1:]


def _is_round(contour: Contour) -> bool:
    return bool(geometry.get_diameter_px(contour) > 0.88 * np.ptp(contour, axis=0).max())


def _find_components(inside: NDArray[np.bool_]) -> list[NDArray[Any]]:
    # Morphological opening separates the field from text that is printed beside it.
    opened = cv2.morphologyEx(inside.view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    contours, _ = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [contour for contour in contours if cv2.contourArea(contour) >= 16**2]


def _compute_hull(region: NDArray[Any], pyramid: Pyramid) -> Contour:
    """Return the hull of a region of the smallest level, in the pixels of level 0."""
    hull = cv2.convexHull(region)[:, 0].astype(np.float64)
    outward = hull - geometry.get_centre_xy_px(hull)
    hull -= outward * (_INSET_THUMBNAIL_PX - 0.5) / np.hypot(*outward.T)[:, None]
    return (hull + 0.5) * 2 ** (len(pyramid.levels) - 1) - 0.5


def _compute_elongation(points_xy_px: NDArray[Any]) -> float:
    sides_px = np.ptp(points_xy_px, axis=0) + 1
    return float(sides_px.max() / sides_px.min())


def is_in_field(field: Contour, transform: CropTransform, size_px: int) -> bool:
    """Whether a view contains no border. A field is convex, so testing the corners is enough."""
    corners_xy_px = transform.to_photograph(_UNIT_SQUARE * (size_px - 1))
    return all(geometry.contains_point(field, corner) for corner in corners_xy_px)


def make_field_mask(field: Contour, transform: CropTransform, size_px: int) -> NDArray[np.bool_]:
    return geometry.fill_contour(transform.to_crop(field), (size_px, size_px))


def mask_outside(rgb: Rgb, inside: NDArray[np.bool_]) -> Rgb:
    return cv2.bitwise_and(rgb, rgb, mask=inside.view(np.uint8))


def fill_outside(rgb: Rgb, inside: NDArray[np.bool_]) -> Rgb:
    """Extrapolate the field's colour smoothly over the border, so that it has no edge."""
    if inside.all():
        return rgb
    weighted = cv2.merge([*cv2.split(mask_outside(rgb, inside)), inside.view(np.uint8) * 255])
    thumbnail = halve_image(halve_image(weighted)).astype(np.float32)
    # Each blur dominates only where the narrower ones contain no field pixels.
    narrow, wide = (cv2.GaussianBlur(thumbnail, (0, 0), sigma) for sigma in (1.2, 4))
    blurred = narrow + 1e-2 * wide + 1e-5 * thumbnail.mean(axis=(0, 1))
    colour = np.clip(blurred[..., :3] * (255 / (blurred[..., 3:] + 1e-9)), 0, 255).astype(np.uint8)
    filled = cv2.resize(colour, inside.shape[::-1], interpolation=cv2.INTER_LINEAR)
    return cv2.copyTo(rgb, inside.view(np.uint8), filled)
