"""Locating an image's single disc, or giving the reason why it is ungradable."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour
from opticdisc.workers.inference import Network
from opticdisc.workers.prepare import locator
from opticdisc.workers.prepare.field import (
    Pyramid,
    find_enclosing_patch,
    find_regions,
    find_retina_patches,
    merge_hulls,
    split_subimages,
)
from opticdisc.workers.prepare.locator import DiscDetection, LocatorOutput

# Every limit is relative to the disc or the field, so none depends on the camera.
_MIN_BRIGHTNESS = 20
# Below the first, no disc is searched for. Below the second, an image with no clear disc is not
# accepted as a retina, since a face or a room can score in between.
_MIN_FUNDUS_PROBABILITY, _CONFIDENT_FUNDUS_PROBABILITY = 0.5, 0.98
_MAX_BLUR = 0.55
_UNCUT_OUTSIDE_FRACTION, _MAX_OUTSIDE_FRACTION = 0.06, 0.4
# Below this, one pixel moves the CDR by 0.03.
_MIN_DISC_DIAMETER_PX = 32
# A field of 45 degrees is about 7 discs across, and one of 60 degrees about 11.
WIDE_FIELD_DIAMETERS = 15
# A typical disc in a 45 degree field, for a seed point that the locator cannot confirm.
_TYPICAL_DISC_FIELDS = 0.15

_NO_DISC = "no optic disc was found in the field; take it again with the disc in view"


class UngradableError(Exception):
    """The message gives the reason, and advice for the retake."""


@dataclass(frozen=True, kw_only=True)
class LocatedDisc:
    disc: DiscDetection
    field: Contour
    # The output for the full field.
    overview: LocatorOutput
    is_hard_to_find: bool = False

    @property
    def field_diameters(self) -> float:
        return float(np.ptp(self.field, axis=0).max()) / geometry.get_diameter_px(self.disc.contour)


def locate_disc(model: Network, pyramid: Pyramid) -> LocatedDisc:
    regions = _require_regions(pyramid)
    field = merge_hulls(regions)
    overview = locator.run_on_field(model, pyramid, field)
    candidates = _find_candidates(model, pyramid, field, overview)

    # A page, a montage or a room: search each sub-image separately.
    subfields = split_subimages(regions)
    if candidates and candidates[0].field_diameters > WIDE_FIELD_DIAMETERS:
        patches = find_enclosing_patch(pyramid, candidates[0].disc.contour)
        subfields += patches or find_retina_patches(pyramid, field)
    elif not candidates:
        subfields += find_retina_patches(pyramid, field)
    candidates = [*_search_fields(model, pyramid, subfields), *candidates]
    discs = [candidate.disc for candidate in candidates]
    confident = [disc.contour for disc in discs if disc.is_confident]
    if any(locator.are_distinct_discs(confident[0], other) for other in confident[1:]):
        raise UngradableError("the picture shows two discs; save each eye as a file of its own")
    has_clear_disc = any(disc.uncertainty <= locator.PLAUSIBLE_UNCERTAINTY for disc in discs)
    if not has_clear_disc and overview.fundus_probability < _CONFIDENT_FUNDUS_PROBABILITY:
        raise UngradableError("the picture is not a fundus photograph, or shows no retinal detail")

    best = candidates[0] if candidates else None
    if best is None or best.disc.uncertainty > locator.PLAUSIBLE_UNCERTAINTY:
        disc = best.disc if best else None
        if (disc or overview).blur <= _MAX_BLUR:
            disc = locator.search_tiles(model, pyramid, field) or disc
        if disc:
            best = LocatedDisc(disc=disc, field=field, overview=overview, is_hard_to_find=True)
    if (best.disc if best else overview).blur > _MAX_BLUR:
        raise UngradableError("the picture is too blurred; focus on the disc and take it again")
    if best is None:
        raise UngradableError(_NO_DISC)
    if geometry.get_diameter_px(best.disc.contour) < _MIN_DISC_DIAMETER_PX:
        # A tiny, uncertain detection is more likely a false one than a small disc.
        raise UngradableError(
            f"the optic disc is under {_MIN_DISC_DIAMETER_PX} px across; export the picture larger"
            if not best.is_hard_to_find and best.field_diameters < 2 * WIDE_FIELD_DIAMETERS
            else _NO_DISC
        )
    return best


def locate_disc_at(model: Network, pyramid: Pyramid, seed_xy_px: Any) -> LocatedDisc:
    """Locate the disc at a grader's `seed_xy_px`. No check applies, so the result needs review."""
    field = merge_hulls(_require_regions(pyramid))
    typical_px = _TYPICAL_DISC_FIELDS * geometry.get_width_px(field)
    if not geometry.contains_point(field, seed_xy_px):
        # The detected field can exclude a dark or grey part of the retina.
        field = merge_hulls([field, geometry.make_ellipse(seed_xy_px, typical_px)])
    overview = locator.run_on_field(model, pyramid, field)
    for diameter_px in (typical_px, 2 * typical_px, 4 * typical_px, typical_px / 2):
        disc = locator.confirm_disc(model, pyramid, field, seed_xy_px, diameter_px)
        if disc and geometry.contains_point(disc.contour, seed_xy_px):
            return LocatedDisc(disc=disc, field=field, overview=overview)
    circle = geometry.make_ellipse(seed_xy_px, typical_px / 2)
    disc = DiscDetection(contour=circle, score=0, uncertainty=1, blur=0, view=overview)
    return LocatedDisc(disc=disc, field=field, overview=overview)


def find_cut_side(location: LocatedDisc) -> int | None:
    """Return -1 or 1 if the field's edge cuts off the disc's left or right side, and 0 if it
    cuts off nothing. None means that the top or the bottom is lost, and with it the CDR."""
    disc = cv2.convexHull(location.disc.contour.astype(np.float32))
    field = cv2.convexHull(location.field.astype(np.float32))
    inside_px2, _ = cv2.intersectConvexConvex(disc, field)
    outside_fraction = 1 - inside_px2 / max(cv2.contourArea(disc), 1)
    if outside_fraction <= _UNCUT_OUTSIDE_FRACTION:
        return 0
    contour, centre_xy_px = location.disc.contour, geometry.get_centre_xy_px(location.disc.contour)
    ends_xy_px = contour[[contour[:, 1].argmin(), contour[:, 1].argmax()]]
    # The field's contour lies a little inside its true edge.
    are_ends_visible = all(
        geometry.contains_point(location.field, xy)
        for xy in 0.95 * ends_xy_px + 0.05 * centre_xy_px
    )
    if outside_fraction > _MAX_OUTSIDE_FRACTION or not are_ends_visible:
        return None
    return get_field_side(location)


def get_field_side(location: LocatedDisc) -> int:
    """Return -1 if the disc lies in the left half of the field, and 1 if in the right."""
    disc_x_px = geometry.get_centre_xy_px(location.disc.contour)[0]
    return 1 if disc_x_px > geometry.get_centre_xy_px(location.field)[0] else -1


def _require_regions(pyramid: Pyramid) -> list[Contour]:
    if pyramid.levels[-1].max() < _MIN_BRIGHTNESS:
        raise UngradableError("the picture is black or too dark; take it again with more flash")
    if not (regions := find_regions(pyramid)):
        raise UngradableError("the picture is blank: it shows no retina")
    return regions


def _find_candidates(
    model: Network, pyramid: Pyramid, field: Contour, overview: LocatorOutput
) -> list[LocatedDisc]:
    if overview.fundus_probability < _MIN_FUNDUS_PROBABILITY:
        return []
    discs = locator.find_discs(model, pyramid, field, overview)
    return [LocatedDisc(disc=disc, field=field, overview=overview) for disc in discs]


def _search_fields(model: Network, pyramid: Pyramid, fields: list[Contour]) -> list[LocatedDisc]:
    """Return the confident discs of each field, the best first."""
    candidates = []
    for field in fields:
        overview = locator.run_on_field(model, pyramid, field)
        candidates += _find_candidates(model, pyramid, field, overview)
    return sorted(
        (candidate for candidate in candidates if candidate.disc.is_confident),
        key=lambda c: (c.field_diameters > WIDE_FIELD_DIAMETERS, c.disc.uncertainty),
    )
