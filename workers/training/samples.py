"""Training samples for the networks, and their sampling probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.image_attributes import MACULA_SIDE_BY_LATERALITY
from opticdisc.shared.domain.nerve_head import compute_vertical_cdr
from opticdisc.shared.domain.records import CROP_DISC_DIAMETER_PX, Contour, Photograph
from opticdisc.workers.prepare.field import Pyramid, find_field

# If the disc is this many field widths off centre, the macula is towards the field's centre.
_OFF_CENTRE_FRACTION = 0.2
_FULL_FIELD_DIAMETERS = 4.5


@dataclass(frozen=True, kw_only=True)
class Annotations:
    """A photograph's labels, in its own pixels."""

    disc: Contour
    # False where no grader drew `disc`, so that it gives only the position and approximate size.
    is_outlined: bool
    cup: Contour | None = None
    fovea_xy_px: NDArray[np.float64] | None = None
    # "L", "R" or empty.
    laterality: str = ""


@dataclass(frozen=True, kw_only=True)
class TrainingSample:
    """An annotated photograph. Points are in the pixels of the pyramid's first level."""

    pyramid: Pyramid
    field: Contour
    disc: Contour
    is_outlined: bool
    cup: Contour | None
    fovea_xy_px: NDArray[np.float64] | None
    # 1 if the macula lies to the right of the disc, -1 if to the left, 0 if that is not known.
    macula_side: int
    set_name: str
    # The same for all sets that the same graders annotated.
    grader_group: str


def infer_macula_side(annotations: Annotations, field: Contour) -> int:
    """The image takes precedence over the laterality, since some cameras store it inverted."""
    x_px, width_px = geometry.get_centre_xy_px(annotations.disc)[0], geometry.get_width_px(field)
    if annotations.fovea_xy_px is not None:
        return int(np.sign(annotations.fovea_xy_px[0] - x_px))
    centre_offset = (geometry.get_centre_xy_px(field)[0] - x_px) / width_px
    is_full_field = width_px > _FULL_FIELD_DIAMETERS * geometry.get_diameter_px(annotations.disc)
    if is_full_field and abs(centre_offset) > _OFF_CENTRE_FRACTION:
        return int(np.sign(centre_offset))
    return MACULA_SIDE_BY_LATERALITY.get(annotations.laterality, 0)


def create_sample(
    photograph: Photograph, annotations: Annotations, set_name: str, grader_group: str
) -> TrainingSample | None:
    """Return the photograph with no more pixels than the views need; None if it is blank."""
    pyramid, scale = Pyramid(photograph.rgb), photograph.reduction
    field = find_field(pyramid)
    if field is None:
        return None
    field = (field + 0.5) * scale - 0.5
    diameter_px = geometry.get_diameter_px(annotations.disc)
    while len(pyramid.levels) > 1 and diameter_px / scale > 2.5 * CROP_DISC_DIAMETER_PX:
        del pyramid.levels[0]
        scale *= 2

    def to_pyramid(points_xy_px: Any) -> Any:
        return None if points_xy_px is None else (points_xy_px + 0.5) / scale - 0.5

    return TrainingSample(
        pyramid=pyramid,
        field=to_pyramid(field),
        disc=to_pyramid(annotations.disc),
        is_outlined=annotations.is_outlined,
        cup=to_pyramid(annotations.cup),
        fovea_xy_px=to_pyramid(annotations.fovea_xy_px),
        macula_side=infer_macula_side(annotations, field),
        set_name=set_name,
        grader_group=grader_group,
    )


def compute_sampling_probabilities(samples: Sequence[TrainingSample]) -> NDArray[np.float64]:
    """Return each sample's probability, oversampling small sets and rare CDRs."""
    set_names = np.array([sample.set_name for sample in samples])
    cdrs = np.array(
        [
            np.nan if sample.cup is None else compute_vertical_cdr(sample.disc, sample.cup)
            for sample in samples
        ]
    )
    probabilities = np.ones(len(samples))
    for name in set(set_names):
        in_set = set_names == name
        similar_counts = (np.abs(cdrs[in_set, None] - cdrs[in_set]) < 0.06).sum(axis=1)
        rarity = np.maximum(similar_counts, 4) ** -0.5
        probabilities[in_set] = rarity / rarity.sum() * in_set.sum() ** 0.4
    # Few photographs have a fovea annotation.
    probabilities *= [1 if sample.fovea_xy_px is None else 2 for sample in samples]
    return probabilities / probabilities.sum()
