"""The one list of measures. results.csv, the Python API, the JSON API and the page follow it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from opticdisc.shared.domain.geometry import get_area_px2, get_height_px, get_width_px
from opticdisc.shared.domain.image_attributes import (
    MACULA_SIDE_BY_LATERALITY,
    UNKNOWN_ATTRIBUTES,
    ImageAttributes,
)
from opticdisc.shared.domain.nerve_head import PROFILE_ANGLES_DEG, NerveHead

RATIO_DIGITS, _PIXEL_DIGITS, _MILLIMETRE_DIGITS = 4, 2, 3
_ANGLE_DIGITS = 1
_BOTH_SIDES = (-1, 1)

type Values = Mapping[str, float | None]
type _Compute = Callable[[NerveHead], float | None]


@dataclass(frozen=True, kw_only=True)
class MeasureContext:
    """The inputs of measures besides the contours. A user may correct them later."""

    # "L", "R" or empty.
    eye: str = ""
    spacing_x_mm: float | None = None
    spacing_y_mm: float | None = None
    attributes: ImageAttributes = UNKNOWN_ATTRIBUTES

    @property
    def macula_side(self) -> int:
        """The image takes precedence over the label, since some cameras store it inverted."""
        return self.attributes.macula_side or MACULA_SIDE_BY_LATERALITY.get(self.eye, 0)

    @property
    def contradicts_label(self) -> bool:
        return bool(self.eye and self.attributes.eye_seen) and self.eye != self.attributes.eye_seen

    def is_upside_down(self, disc_y_px: float | None) -> bool:
        """A mirrored image or a wrong label also contradicts the label, but leaves the fovea
        below the disc's centre, where it nearly always lies."""
        fovea = self.attributes.fovea_xy_px
        return bool(self.contradicts_label and fovea and disc_y_px and fovea[1] < disc_y_px)

    def get_vertical_sign(self, values: Values) -> int:
        """Return 1 if the eye's superior side is at the image's top, and -1 if at its bottom."""
        return -1 if self.is_upside_down(values["disc_y_px"]) else 1

    def to_anatomical_deg(self, image_deg: Any, values: Values) -> Any:
        """Convert to 0 at temporal, 90 at superior, 180 at nasal and 270 at inferior."""
        from_temporal_deg = image_deg if self.macula_side > 0 else 180 - image_deg
        return -self.get_vertical_sign(values) * from_temporal_deg % 360


@dataclass(frozen=True)
class Measure:
    """Either function returns None where the measure does not exist.

    With both, `from_contours` measures in image coordinates, and `from_context` converts that.
    """

    name: str
    label: str
    digits: int = _PIXEL_DIGITS
    from_contours: _Compute | None = None
    # Receives the values of `from_contours`, by measure name.
    from_context: Callable[[Values, MeasureContext], float | None] | None = None
    # The sides of the disc that must lie in the field: -1 for the left, 1 for the right.
    required_sides: tuple[int, ...] = ()
    # The period, if the measure is an angle.
    period_deg: int | None = None


def _make_disc_measure(
    name: str, label: str, compute: _Compute, digits: int = _PIXEL_DIGITS
) -> Measure:
    return Measure(name, label, digits, compute, required_sides=_BOTH_SIDES)


def _make_cup_measure(
    name: str, label: str, compute: _Compute, digits: int = _PIXEL_DIGITS
) -> Measure:
    return _make_disc_measure(name, label, _require_cup(compute), digits)


def _make_rim_measure(name: str, label: str, quadrant: str, *sides: int) -> Measure:
    compute = _require_cup(lambda head: head.quadrant_rims_px[quadrant])
    return Measure(name, label, from_contours=compute, required_sides=sides)


def _require_cup(compute: _Compute) -> _Compute:
    return lambda head: None if head.cup is None else compute(head)


def _get_sector_rim_px(sector: str, values: Values, context: MeasureContext) -> float | None:
    """The stored superior and inferior rims are those at the image's top and bottom."""
    vertical = {1: "rim_superior_px", -1: "rim_inferior_px"}
    horizontal = {1: "rim_right_px", -1: "rim_left_px"}
    names = {
        "superior": vertical[context.get_vertical_sign(values)],
        "inferior": vertical[-context.get_vertical_sign(values)],
        "temporal": horizontal.get(context.macula_side, ""),
        "nasal": horizontal.get(-context.macula_side, ""),
    }
    return values.get(names[sector])


def _make_sector_measure(sector: str, quadrant: str = "") -> Measure:
    name, label = f"rim_{sector}_px", f"{sector.capitalize()} rim (px)"
    stored = _make_rim_measure(name, label, quadrant) if quadrant else Measure(name, label)
    return replace(stored, from_context=partial(_get_sector_rim_px, sector))


def _check_isnt_rule(values: Values, context: MeasureContext) -> int | None:
    sectors = ("inferior", "superior", "nasal", "temporal")
    rims_px = [_get_sector_rim_px(sector, values, context) for sector in sectors]
    if len(valid_px := [rim for rim in rims_px if rim is not None]) < len(rims_px):
        return None
    return int(all(wider > narrower for wider, narrower in pairwise(valid_px)))


def _get_thinnest_rim_deg(values: Values, context: MeasureContext) -> float | None:
    if (image_deg := values["rim_min_angle_deg"]) is None or not context.macula_side:
        return None
    return float(context.to_anatomical_deg(image_deg, values))


def _get_tilt_deg(values: Values, context: MeasureContext) -> float | None:
    if (image_deg := values["disc_tilt_deg"]) is None or not context.macula_side:
        return None
    return image_deg * context.macula_side * context.get_vertical_sign(values)


def _make_offset_measure(
    name: str,
    label: str,
    digits: int,
    compute: Callable[[float, float, Values, MeasureContext], Any],
) -> Measure:
    """`compute` receives the fovea's x and y offsets from the disc's centre, in pixels."""

    def compute_value(values: Values, context: MeasureContext) -> float | None:
        fovea, x_px, y_px = context.attributes.fovea_xy_px, values["disc_x_px"], values["disc_y_px"]
        if fovea is None or x_px is None or y_px is None:
            return None
        return compute(fovea[0] - x_px, fovea[1] - y_px, values, context)

    return Measure(name, label, digits, from_context=compute_value)


def _get_length_px(x_px: float, y_px: float, *_: object) -> float:
    return math.hypot(x_px, y_px)


def _get_length_diameters(
    x_px: float, y_px: float, values: Values, _: MeasureContext
) -> float | None:
    area = values["disc_area_px2"]
    return math.hypot(x_px, y_px) / math.sqrt(4 * area / math.pi) if area else None


def _get_length_mm(x_px: float, y_px: float, _: Values, context: MeasureContext) -> float | None:
    x_mm, y_mm = context.spacing_x_mm, context.spacing_y_mm
    return math.hypot(x_px * x_mm, y_px * y_mm) if x_mm and y_mm else None


def _get_angle_deg(x_px: float, y_px: float, values: Values, context: MeasureContext) -> float:
    return math.degrees(math.atan2(y_px * context.get_vertical_sign(values), abs(x_px)))


def _make_fovea_measure(name: str, label: str, axis: int) -> Measure:
    def get_coordinate(_: Values, context: MeasureContext) -> float | None:
        return context.attributes.fovea_xy_px[axis] if context.attributes.fovea_xy_px else None

    return Measure(name, label, from_context=get_coordinate)


def _make_mm_measure(name_px: str, label: str, x_power: int, y_power: int) -> Measure:
    def convert_to_mm(values: Values, context: MeasureContext) -> float | None:
        size_px, x_mm, y_mm = values[name_px], context.spacing_x_mm, context.spacing_y_mm
        if size_px is None or not (x_mm and y_mm):
            return None
        return size_px * (x_mm**x_power * y_mm**y_power)

    name = name_px.replace("_px", "_mm")
    return Measure(name, label, _MILLIMETRE_DIGITS, from_context=convert_to_mm)


MEASURES = (
    _make_cup_measure(
        "cdr_horizontal",
        "Horizontal CDR",
        lambda head: head.compute_ratio(get_width_px),
        RATIO_DIGITS,
    ),
    _make_cup_measure(
        "cdr_area", "Area CDR", lambda head: head.compute_ratio(get_area_px2), RATIO_DIGITS
    ),
    Measure("disc_x_px", "Disc centre, x (px)", from_contours=lambda head: head.centre_xy_px[0]),
    Measure("disc_y_px", "Disc centre, y (px)", from_contours=lambda head: head.centre_xy_px[1]),
    Measure(
        "disc_height_px", "Disc height (px)", from_contours=lambda head: get_height_px(head.disc)
    ),
    _make_disc_measure("disc_width_px", "Disc width (px)", lambda head: get_width_px(head.disc)),
    _make_disc_measure("disc_area_px2", "Disc area (px²)", lambda head: get_area_px2(head.disc)),
    Measure(
        "cup_height_px",
        "Cup height (px)",
        from_contours=_require_cup(lambda head: get_height_px(head.clipped_cup)),
    ),
    _make_sector_measure("superior", "top"),
    _make_sector_measure("inferior", "bottom"),
    _make_sector_measure("nasal"),
    _make_sector_measure("temporal"),
    _make_rim_measure("rim_left_px", "Rim on the picture's left (px)", "left", -1),
    _make_rim_measure("rim_right_px", "Rim on the picture's right (px)", "right", 1),
    _make_fovea_measure("fovea_x_px", "Fovea, x (px)", 0),
    _make_fovea_measure("fovea_y_px", "Fovea, y (px)", 1),
    _make_mm_measure("disc_height_px", "Disc height (mm)", 0, 1),
    _make_mm_measure("disc_width_px", "Disc width (mm)", 1, 0),
    _make_mm_measure("disc_area_px2", "Disc area (mm²)", 1, 1),
    _make_mm_measure("cup_height_px", "Cup height (mm)", 0, 1),
    _make_cup_measure(
        "rim_to_disc_min",
        "Thinnest rim-to-disc ratio",
        lambda head: float(head.rim_to_disc.min()),
        RATIO_DIGITS,
    ),
    Measure(
        "rim_min_angle_deg",
        "Thinnest rim, from temporal through superior (°)",
        _ANGLE_DIGITS,
        from_contours=_require_cup(lambda head: head.thinnest_rim_deg),
        from_context=_get_thinnest_rim_deg,
        required_sides=_BOTH_SIDES,
        period_deg=360,
    ),
    Measure("isnt", "ISNT rule holds (1 or 0)", 0, from_context=_check_isnt_rule),
    _make_cup_measure(
        "cup_area_px2", "Cup area (px²)", lambda head: get_area_px2(head.clipped_cup)
    ),
    _make_cup_measure(
        "rim_area_px2",
        "Rim area (px²)",
        lambda head: get_area_px2(head.disc) * (1 - head.compute_ratio(get_area_px2)),
    ),
    _make_mm_measure("cup_area_px2", "Cup area (mm²)", 1, 1),
    _make_mm_measure("rim_area_px2", "Rim area (mm²)", 1, 1),
    _make_disc_measure("disc_ovality", "Disc ovality", lambda head: head.ovality, RATIO_DIGITS),
    Measure(
        "disc_tilt_deg",
        "Disc tilt, top towards the macula (°)",
        _ANGLE_DIGITS,
        from_contours=lambda head: head.tilt_deg,
        from_context=_get_tilt_deg,
        required_sides=_BOTH_SIDES,
        period_deg=180,
    ),
    _make_offset_measure("fovea_distance_px", "Disc to fovea (px)", _PIXEL_DIGITS, _get_length_px),
    _make_offset_measure(
        "fovea_distance_diameters", "Disc to fovea (disc diameters)", 3, _get_length_diameters
    ),
    _make_offset_measure(
        "fovea_distance_mm", "Disc to fovea (mm)", _MILLIMETRE_DIGITS, _get_length_mm
    ),
    _make_offset_measure(
        "fovea_angle_deg", "Fovea below the disc's level (°)", _ANGLE_DIGITS, _get_angle_deg
    ),
)


def measure_contours(head: NerveHead, stored: Values | None = None) -> dict[str, float | None]:
    """Return the measures that need no context. Only those missing from `stored` are computed."""
    stored = stored or {}
    functions = ((measure.name, measure.from_contours) for measure in MEASURES)
    return {
        name: stored[name] if name in stored else compute(head)
        for name, compute in functions
        if compute
    }


def complete_measures(contour_values: Values, context: MeasureContext) -> dict[str, float | None]:
    """Return every measure, rounded as it is reported."""
    out_of_field = (x.name for x in MEASURES if context.attributes.cut_side in x.required_sides)
    inputs, values = {**contour_values, **dict.fromkeys(out_of_field)}, {}
    for measure in MEASURES:
        compute = measure.from_context
        value = compute(inputs, context) if compute else inputs[measure.name]
        values[measure.name] = None if value is None else round(value, measure.digits)
    return values


def compute_rim_profile(head: NerveHead, context: MeasureContext) -> dict[int, float] | None:
    """Return the rim-to-disc ratio by its angle from temporal through superior, in degrees."""
    if head.cup is None or not context.macula_side or context.attributes.cut_side:
        return None
    angles_deg = context.to_anatomical_deg(PROFILE_ANGLES_DEG, {"disc_y_px": head.centre_xy_px[1]})
    ratios = head.rim_to_disc.round(RATIO_DIGITS)
    return dict(sorted(zip(angles_deg.tolist(), ratios.tolist(), strict=True)))


def describe_laterality_conflict(context: MeasureContext, disc_y_px: float) -> str:
    """Return the note for an image whose laterality contradicts its label."""
    names = {"L": "left", "R": "right"}
    labelled, seen = names[context.eye], names[context.attributes.eye_seen]
    advice = "check the label, and whether the camera mirrors or inverts its pictures"
    if context.is_upside_down(disc_y_px):
        advice = "it seems to be upside down, and the rim's sectors are named accordingly"
    return f"labelled as the {labelled} eye, but looks like a {seen}; {advice}"
