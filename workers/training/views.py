"""Random training views of labelled photographs, for the locator and for `net`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import CROP_DISC_DIAMETER_PX, Contour, Rgb
from opticdisc.workers.inference import INPUT_SIZE_PX
from opticdisc.workers.methods import net
from opticdisc.workers.prepare import locator
from opticdisc.workers.prepare.field import (
    fill_outside,
    make_field_mask,
    make_transform,
    mask_outside,
)
from opticdisc.workers.training import augment
from opticdisc.workers.training.atrophy import draw_atrophy
from opticdisc.workers.training.augment import sample_log_uniform
from opticdisc.workers.training.samples import TrainingSample

# Views are cropped larger than the network's input, as a margin for rotation and warping.
_PADDED_PX = 232
_GRID_PX = (np.mgrid[:INPUT_SIZE_PX, :INPUT_SIZE_PX][::-1] - (INPUT_SIZE_PX - 1) / 2).astype(
    np.float32
)


@dataclass(frozen=True, kw_only=True)
class _View:
    rgb: Rgb
    in_field: NDArray[np.bool_]
    # One plane of 0 to 255 for each requested contour.
    masks: NDArray[Any]
    # The direction of the macula as a unit vector; zero where it is not known.
    macula_xy: NDArray[np.float64]
    # From 0 for an upright view to 1 for one rotated by 90 degrees.
    rotation: float


def _warp_view(
    sample: TrainingSample,
    contours: Sequence[Contour],
    centre_xy_px: Any,
    side_px: float,
    rng: Generator,
    *,
    cup_growth: float = 0,
    is_myopic: bool = False,
    is_sideways: bool = False,
) -> _View:
    """Return a rotated, flipped and stretched view; `cup_growth` magnifies the disc's centre."""
    transform = make_transform(centre_xy_px, side_px * _PADDED_PX / INPUT_SIZE_PX, _PADDED_PX)
    angle = rng.normal(0, 0.2) if rng.random() < 0.8 else rng.uniform(-np.pi, np.pi)
    angle += is_sideways * np.pi / 2
    # A myopic disc is tilted, so it looks narrow.
    stretch = np.exp(rng.normal(0, 0.05) + is_myopic * rng.uniform(0, 0.2))
    flips = np.array([rng.choice([-1, 1]), rng.choice([-1, 1], p=[0.25, 0.75])])
    rotation_matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = (rotation_matrix * flips * [stretch, 1 / stretch]).astype(np.float32)
    x, y = np.tensordot(matrix, _GRID_PX, 1) + np.float32((_PADDED_PX - 1) / 2)
    radius_px = geometry.get_diameter_px(sample.disc) / 2 / transform.scale
    if cup_growth and sample.cup is not None:
        cup_x, cup_y = transform.to_crop(geometry.get_centre_xy_px(sample.cup)).tolist()
        displacement = cup_growth * np.maximum(1 - np.hypot(x - cup_x, y - cup_y) / radius_px, 0)
        x, y = x - displacement * (x - cup_x), y - displacement * (y - cup_y)
    if rng.random() < 0.5:
        x, y = (axis + 2 * augment.generate_smooth_noise(rng, x.shape, 5) for axis in (x, y))
    planes = [
        make_field_mask(contour, transform, _PADDED_PX) for contour in (sample.field, *contours)
    ]
    masks = np.array([cv2.remap(plane.view(np.uint8) * 255, x, y, 1) for plane in planes])
    rgb = cv2.remap(sample.pyramid.sample_view(transform, _PADDED_PX), x, y, cv2.INTER_LINEAR)
    if is_myopic and sample.is_outlined:
        offset_px = transform.to_crop(geometry.get_centre_xy_px(sample.disc)) - (_PADDED_PX - 1) / 2
        disc_xy_px = np.linalg.solve(matrix, offset_px) + (INPUT_SIZE_PX - 1) / 2
        rgb = draw_atrophy(rgb, masks[1], disc_xy_px, radius_px, rng)
    macula_xy = np.linalg.solve(matrix, [sample.macula_side, 0])
    macula_xy /= max(np.hypot(*macula_xy), 1e-6)
    rotation = float(np.interp(abs(np.sin(angle)), (0.5, 0.87), (0, 1)))
    return _View(
        rgb=rgb, in_field=masks[0] > 250, masks=masks[1:], macula_xy=macula_xy, rotation=rotation
    )


def _sample_tight_crop_mask(rng: Generator, radius_px: float) -> NDArray[np.bool_]:
    """Return the mask of a tight crop around the disc, or of a field that ends near it."""
    x, y = _GRID_PX
    if rng.random() < 0.6:
        left, right, top, bottom = radius_px * rng.uniform(1.15, 1.9) * rng.uniform(0.93, 1.1, 4)
        return (x > -left) & (x < right) & (y > -top) & (y < bottom)
    return _sample_half_plane(rng, radius_px * rng.uniform(1.05, 1.8))


def _sample_half_plane(
    rng: Generator, distance_px: float, xy_px: Any = (0, 0), *, sides: int = 4
) -> NDArray[np.bool_]:
    """Return a half-plane whose edge is `distance_px` from `xy_px`; vertical if `sides` is 2."""
    angle = rng.integers(sides) * 2 * np.pi / sides + rng.normal(0, 0.3) * rng.integers(2)
    x, y = _GRID_PX
    return (x - xy_px[0]) * np.cos(angle) + (y - xy_px[1]) * np.sin(angle) < distance_px


def _sample_strength(rng: Generator) -> float:
    return 0.25 if rng.random() < 0.35 else 1.0


def _build_summary_targets(
    names: Sequence[str], macula_xy: Any, **probabilities: Any
) -> dict[str, Any]:
    """Return the targets of a network's summary. Missing ones are masked out of the loss."""
    if np.any(macula_xy):
        probabilities["macula_right"], probabilities["macula_below"] = (1 + macula_xy) / 2
    return {
        "summary": np.array([probabilities.get(name, 0) for name in names], np.float32),
        "summary_weights": np.array([name in probabilities for name in names], np.float32),
    }


def sample_net_view(sample: TrainingSample, rng: Generator) -> dict[str, Any]:
    diameter_px = geometry.get_diameter_px(sample.disc)
    centre_xy_px = geometry.get_centre_xy_px(sample.disc) + rng.normal(0, 0.05, 2) * diameter_px
    zoom = np.exp(rng.normal(0, 0.13))
    # Labelled CDRs cluster around 0.45; without this the network regresses towards that value.
    growth = rng.uniform(-0.95, 0.6) if rng.random() < 0.5 else 0
    contours = [sample.disc, sample.disc if sample.cup is None else sample.cup]
    side_px = INPUT_SIZE_PX / CROP_DISC_DIAMETER_PX * diameter_px * zoom
    is_myopic = rng.random() < 0.12
    view = _warp_view(
        sample, contours, centre_xy_px, side_px, rng, cup_growth=growth, is_myopic=is_myopic
    )
    in_field = view.in_field
    radius_px, crop_variate = CROP_DISC_DIAMETER_PX / 2 / zoom, rng.random()
    if crop_variate < 0.28:
        in_field = in_field & _sample_tight_crop_mask(rng, radius_px)
    elif crop_variate < 0.35:
        in_field = in_field & _sample_half_plane(rng, radius_px * rng.uniform(0.35, 1.05), sides=2)
    strength = _sample_strength(rng)
    rgb = fill_outside(view.rgb, view.in_field)
    if rng.random() < 0.5 * strength:
        rgb = augment.flatten_pallor(rgb, view.masks[0], rng.uniform(-0.3, 0.9))
    rgb = augment.jitter_colour(rgb, rng, strength)
    if rng.random() < 0.04:
        rgb = augment.apply_clahe(rgb, rng, rng.uniform(1, 4), int(rng.integers(1, 4)))
    sigma_px = sample_log_uniform(rng, 0.4, 2.2) * (rng.random() < 0.25 * strength)
    rgb = augment.apply_blur(rgb, sigma_px)
    mask_weights = np.full_like(view.masks, 255)
    mask_weights[1] *= sample.cup is not None
    rgb = fill_outside(augment.add_artefacts(rgb, rng, strength), in_field)
    return {
        "rgb": rgb,
        "masks": view.masks,
        "mask_weights": mask_weights,
        **_build_summary_targets(net.SUMMARY_NAMES, view.macula_xy),
    }


def _sample_locator_box(sample: TrainingSample, rng: Generator) -> tuple[Any, float]:
    """Return the centre and side of a full field, a close-up, or a crop that may miss the disc."""
    centre_xy_px = geometry.get_centre_xy_px(sample.disc)
    diameter_px = geometry.get_diameter_px(sample.disc)
    low, high = sample.field.min(axis=0), sample.field.max(axis=0)
    field_size_px = max(high - low)
    view_variate = rng.random()
    if view_variate < 0.36:
        side_px = field_size_px * sample_log_uniform(rng, 0.8, 1.5)
        return (low + high) / 2 + rng.normal(0, 0.04, 2) * field_size_px, side_px
    if view_variate < 0.64:
        side_px = locator.CLOSE_VIEW_DIAMETERS * diameter_px * np.exp(rng.normal(0, 0.17))
        return centre_xy_px + rng.normal(0, 0.1, 2) * diameter_px, side_px
    if view_variate < 0.8 or field_size_px < 4 * diameter_px:
        side_px = diameter_px * sample_log_uniform(rng, 1.1, max(2, field_size_px / diameter_px))
        return centre_xy_px + rng.uniform(-0.5, 0.5, 2) * (side_px - diameter_px), side_px
    # Take the brightest of a few random points: lesions and atrophy are the hard negatives.
    points = rng.uniform(low, high, (int(sample_log_uniform(rng, 1, 40)), 2))
    points = points[np.argsort(np.hypot(*(points - centre_xy_px).T) < 1.5 * diameter_px)]
    points = points[: max(1, int(0.7 * len(points)))]
    columns, rows = points.astype(int).T
    brightest = points[sample.pyramid.levels[0][rows, columns, 1].argmax()]
    return brightest, diameter_px * sample_log_uniform(rng, 1.2, 6)


def _get_locator_contours(sample: TrainingSample) -> list[Contour]:
    """Return the disc, the inner and outer edges of a band around its boundary, and the fovea."""
    centre_xy_px = geometry.get_centre_xy_px(sample.disc)
    diameter_px = geometry.get_diameter_px(sample.disc)
    contours = [centre_xy_px + (sample.disc - centre_xy_px) * scale for scale in (1, 0.6, 1.5)]
    if sample.fovea_xy_px is None:
        # An unannotated fovea is only known not to be next to the disc.
        return [*contours, geometry.make_ellipse(centre_xy_px, 1.2 * diameter_px)]
    return [*contours, geometry.make_ellipse(sample.fovea_xy_px, 0.45 * diameter_px)]


def _paste_on_background(
    rgb: Rgb, masks: NDArray[Any], in_field: Any, rng: Generator
) -> tuple[Rgb, Any]:
    """Paste 1, 2 or 4 downscaled copies of a view on a plain or non-fundus background."""
    copy_count = int(rng.choice([1, 2, 4], p=[0.5, 0.35, 0.15]))
    side_px = int(INPUT_SIZE_PX * (rng.uniform(0.4, 0.9) if copy_count == 1 else 0.5))
    background = np.full_like(rgb, rng.choice([0, 0, 235]))
    if rng.random() < (0.7 if copy_count == 1 else 0.1):
        background = augment.draw_non_fundus(rng, INPUT_SIZE_PX)
    planes = np.dstack([rgb, in_field * np.uint8(255), *masks])
    downscaled = np.dstack(
        [cv2.resize(x, (side_px, side_px), interpolation=cv2.INTER_AREA) for x in cv2.split(planes)]
    )
    pasted = np.zeros_like(planes)
    for index in range(copy_count):
        top, left = rng.integers(INPUT_SIZE_PX - side_px + 1, size=2).tolist()
        left = left if copy_count == 1 else index % 2 * side_px
        top = top if copy_count < 4 else index // 2 * side_px
        pasted[top : top + side_px, left : left + side_px] = downscaled[:, :: rng.choice([-1, 1])]
    rgb = np.where(pasted[..., 3:4] > 127, pasted[..., :3], background)
    return rgb, pasted.transpose(2, 0, 1)[4:]


def sample_locator_view(sample: TrainingSample, rng: Generator) -> dict[str, Any]:
    centre_xy_px, side_px = _sample_locator_box(sample, rng)
    contours = _get_locator_contours(sample)
    is_myopic, is_sideways = (rng.random(2) < 0.2).tolist()
    view = _warp_view(
        sample, contours, centre_xy_px, side_px, rng, is_myopic=is_myopic, is_sideways=is_sideways
    )
    (disc, inner, outer, fovea), in_field = view.masks, view.in_field
    unknown = np.zeros_like(view.masks[:2])
    if not sample.is_outlined:
        unknown[0] = outer & ~inner
    if sample.fovea_xy_px is None:
        fovea, unknown[1] = np.zeros_like(fovea), ~fovea
    radius_px = geometry.get_diameter_px(sample.disc) / 2 * INPUT_SIZE_PX / side_px
    rgb = fill_outside(view.rgb, in_field)

    crop_variate = rng.random()
    rows, columns = np.nonzero(disc)
    if crop_variate < 0.25:
        in_field = in_field & (np.hypot(*_GRID_PX) < INPUT_SIZE_PX * rng.uniform(0.48, 0.6))
    elif crop_variate < 0.4 and len(rows):
        disc_xy_px = np.array([columns.mean(), rows.mean()]) - INPUT_SIZE_PX / 2
        distance_px = radius_px * rng.uniform(-0.3, 1.4)
        in_field = in_field & _sample_half_plane(rng, distance_px, disc_xy_px)
    elif crop_variate < 0.52:
        in_field = in_field & _sample_tight_crop_mask(rng, max(radius_px, 30))
    # A disc that is almost entirely outside the field counts as absent.
    has_disc = (disc[in_field] > 127).sum() >= 0.15 * min(np.pi * radius_px**2, INPUT_SIZE_PX**2)
    masks = np.array([disc * has_disc, fovea * in_field, *unknown])

    is_fundus = rng.random() > 0.08 and in_field.mean() > 0.02
    if not is_fundus:
        rgb, masks = augment.draw_non_fundus(rng, INPUT_SIZE_PX), masks * 0
        in_field = in_field | (rng.random() < 0.6)
    blur_level = sample_log_uniform(rng, 0.08, 2) * (is_fundus and rng.random() < 0.2)
    is_enhanced = is_fundus and not blur_level and rng.random() < 0.1
    strength = 0.25 if is_enhanced else _sample_strength(rng)
    rgb = augment.jitter_colour(rgb, rng, strength)
    if is_enhanced:
        tile_count = int(np.clip(rng.uniform(40, 90) / radius_px, 2, 10))
        rgb = mask_outside(rgb, in_field)
        rgb = augment.apply_clahe(rgb, rng, rng.uniform(3, 10), tile_count)
    rgb = augment.apply_blur(rgb, min(blur_level * locator.FULL_BLUR_DIAMETERS * 2 * radius_px, 12))
    rgb = mask_outside(augment.add_artefacts(rgb, rng, strength), in_field)
    macula_xy = view.macula_xy * (is_fundus and has_disc)
    if is_fundus and not blur_level and radius_px < 20 and rng.random() < 0.18:
        (rgb, masks), macula_xy = _paste_on_background(rgb, masks, in_field, rng), macula_xy * 0
    targets = {"fundus": is_fundus, "blur": min(blur_level, 1), "enhanced": is_enhanced}
    if is_fundus and has_disc:
        targets["turned"] = view.rotation
    summary = _build_summary_targets(locator.SUMMARY_NAMES, macula_xy, **targets)
    return {"rgb": rgb, "masks": masks[:2].copy(), "mask_weights": ~masks[2:], **summary}
