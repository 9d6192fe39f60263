"""Cropping a decoded photograph around its disc, or giving the reason why it is ungradable."""

from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import (
    CROP_DISC_DIAMETER_PX,
    CROP_SIZE_PX,
    Crop,
    ImageWarning,
    Photograph,
    PreparedImage,
    Rgb,
)
from opticdisc.shared.images.samples import halve_image
from opticdisc.shared.images.stored_crop import decode_crop
from opticdisc.workers.inference import Network
from opticdisc.workers.models import load_model
from opticdisc.workers.prepare import locator, search
from opticdisc.workers.prepare.colours import ColourStatistics, has_blue_disc
from opticdisc.workers.prepare.field import (
    Pyramid,
    fill_outside,
    is_in_field,
    make_field_mask,
    make_transform,
)
from opticdisc.workers.prepare.search import LocatedDisc, UngradableError

_CROP_DIAMETERS = CROP_SIZE_PX / CROP_DISC_DIAMETER_PX
_DETAIL_SIZE_PX = 2 * CROP_SIZE_PX
_PREVIEW_LIMIT_PX = 800

# Limits on the mean probability of the full-field view and the close-up.
_MAX_ENHANCED_PROBABILITY, _MAX_ROTATED_PROBABILITY = 0.6, 0.75
# CLAHE can leave the disc nearly unchanged, so a high full-field probability is enough.
_MAX_OVERVIEW_ENHANCED_PROBABILITY = 0.85


def _encode_jpeg(rgb: Rgb, quality: int, subsampling: str = "420") -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), quality, "RGB", subsampling)


def _detect_warnings(
    location: LocatedDisc, colours: ColourStatistics, crop_rgb: Rgb
) -> set[ImageWarning]:
    overview, close_up = location.overview, location.disc.view
    enhanced = (overview.enhanced_probability + close_up.enhanced_probability) / 2
    rotated = (overview.rotated_probability + close_up.rotated_probability) / 2
    conditions = {
        ImageWarning.WIDE_FIELD: location.field_diameters > search.WIDE_FIELD_DIAMETERS,
        ImageWarning.TWO_LASERS: colours.is_two_laser,
        ImageWarning.FALSE_COLOURS: has_blue_disc(crop_rgb),
        ImageWarning.ENHANCED: overview.enhanced_probability > _MAX_OVERVIEW_ENHANCED_PROBABILITY
        or enhanced > _MAX_ENHANCED_PROBABILITY,
        ImageWarning.ROTATED: rotated > _MAX_ROTATED_PROBABILITY,
    }
    return {warning for warning, applies in conditions.items() if applies}


def _compute_features(location: LocatedDisc, reduction: int) -> dict[str, float]:
    fovea_xy_px = locator.find_fovea(location.overview, location.field, location.disc.contour)
    x_px, y_px = (np.nan, np.nan) if fovea_xy_px is None else (fovea_xy_px + 0.5) * reduction - 0.5
    return {
        "hard_to_find": float(location.is_hard_to_find),
        "locator_doubt": location.disc.uncertainty,
        "sharpness": 1 - location.disc.blur,
        "macula_x": (location.overview.macula_x + location.disc.view.macula_x) / 2,
        "fovea_x_px": float(x_px),
        "fovea_y_px": float(y_px),
    }


def prepare_photograph(
    photograph: Photograph,
    models_dir: Path | None = None,
    seed_xy_px: tuple[float, float] | None = None,
) -> PreparedImage:
    model, pyramid = load_model("locator", models_dir), Pyramid(photograph.rgb)
    colours = ColourStatistics(pyramid.levels[-1])
    if colours.is_blue:
        # OpenCV uses BGR order, and images are often saved or passed on in that order.
        swapped = Pyramid(cv2.cvtColor(photograph.rgb, cv2.COLOR_BGR2RGB))
        swapped_colours = ColourStatistics(swapped.levels[-1])
        corrected = _crop_pyramid(photograph, model, swapped, swapped_colours, seed_xy_px)
        if corrected.crop and ImageWarning.FALSE_COLOURS not in corrected.signals:
            return corrected
    return _crop_pyramid(photograph, model, pyramid, colours, seed_xy_px)


def _crop_pyramid(
    photograph: Photograph,
    model: Network,
    pyramid: Pyramid,
    colours: ColourStatistics,
    seed_xy_px: tuple[float, float] | None,
) -> PreparedImage:
    small_levels = (rgb for rgb in pyramid.levels if max(rgb.shape) < _PREVIEW_LIMIT_PX)
    preview_jpeg = _encode_jpeg(next(small_levels, pyramid.levels[-1]), 80)
    reduction = photograph.reduction
    try:
        if seed_xy_px is None:
            location = search.locate_disc(model, pyramid)
        else:
            reduced_xy_px = (np.array(seed_xy_px) + 0.5) / reduction - 0.5
            location = search.locate_disc_at(model, pyramid, reduced_xy_px)
        cut_side = search.find_cut_side(location)
        if cut_side is None and seed_xy_px is not None:
            # The grader judges whether the disc is whole: a dark margin can pass for the border.
            cut_side = search.get_field_side(location)
        if cut_side is None:
            raise UngradableError(
                "the optic disc is cut by the edge of the field; "
                "take it again with the disc nearer the middle"
            )
    except UngradableError as error:
        return PreparedImage(
            crop=None,
            rejection_reason=str(error),
            preview_jpeg=preview_jpeg,
            signals={"quality": 0.0},
        )

    centre_xy_px = geometry.get_centre_xy_px(location.disc.contour)
    side_px = _CROP_DIAMETERS * geometry.get_diameter_px(location.disc.contour)
    transform = make_transform(centre_xy_px, side_px, CROP_SIZE_PX)
    detail = pyramid.sample_view(
        make_transform(centre_xy_px, side_px, _DETAIL_SIZE_PX), _DETAIL_SIZE_PX
    )
    detail_jpeg, crop_jpeg = _encode_jpeg(detail, 88), None
    if not is_in_field(location.field, transform, CROP_SIZE_PX):
        inside = make_field_mask(location.field, transform, CROP_SIZE_PX)
        crop_jpeg = _encode_jpeg(fill_outside(halve_image(detail), inside), 93, subsampling="444")
    # Decode the JPEG, so that the methods get the same pixels here as from the store.
    rgb = decode_crop(crop_jpeg or detail_jpeg)
    full_size_xy_px = (centre_xy_px + 0.5) * reduction - 0.5
    full_size_transform = make_transform(full_size_xy_px, side_px * reduction, CROP_SIZE_PX)
    image_warnings = photograph.warnings | _detect_warnings(location, colours, rgb)
    return PreparedImage(
        crop=Crop(rgb=rgb, transform=full_size_transform),
        preview_jpeg=preview_jpeg,
        detail_jpeg=detail_jpeg,
        crop_jpeg=crop_jpeg,
        signals={
            **_compute_features(location, reduction),
            **{warning.value: 1.0 for warning in image_warnings},
            "cut_side": float(cut_side),
            "pointed": float(seed_xy_px is not None),
        },
    )
