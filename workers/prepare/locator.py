"""Locating the disc: inference on the full field, then on a close-up of each proposal."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour, CropTransform
from opticdisc.workers import inference
from opticdisc.workers.inference import INPUT_SIZE_PX, Network
from opticdisc.workers.prepare.field import (
    Pyramid,
    is_in_field,
    make_field_mask,
    make_transform,
    mask_outside,
)

MODEL_FILE = "locator.onnx"
load = inference.Network
# The network's image-level probabilities, in the order of its output.
SUMMARY_NAMES = ("fundus", "blur", "macula_right", "macula_below", "enhanced", "turned")

CLOSE_VIEW_DIAMETERS = 2.3
# The network rates blur from 0 to 1, which is a Gaussian of this fraction of the disc's diameter.
FULL_BLUR_DIAMETERS = 0.08
_MAX_PROPOSALS = 5
_MAX_CLOSE_UPS = 3
# The threshold is low, since the close-up confirms or rejects each proposal.
_PROPOSAL_LOGIT = -2.0
_MIN_SCORE = 0.6
# Once a disc is confident, another proposal needs this score to get a close-up.
_MIN_SECOND_DISC_SCORE = 0.85
_MIN_FOVEA_PROBABILITY = 0.15
# In disc diameters: the fovea's usual distance, its standard deviation in x and y, and its radius.
_FOVEA_DISTANCE, _FOVEA_SIGMAS, _FOVEA_RADIUS = 2.6, (0.7, 1.1), 0.9
# Nearly all discs are below the first, and nearly no false detection is below the second.
_CONFIDENT_UNCERTAINTY, PLAUSIBLE_UNCERTAINTY = 0.05, 0.085
# The tiles of the exhaustive search: their centres and their side, as fractions of the field.
_TILE_CENTRES, _TILE_SIDE = np.linspace(0.12, 0.88, 5), 0.32


@dataclass(frozen=True, kw_only=True)
class LocatorOutput:
    """The network's output for one view."""

    transform: CropTransform
    disc_logits: NDArray[np.float32]
    fovea_logits: NDArray[np.float32]
    fundus_probability: float
    blur: float
    # The probability that the contrast was equalised, as by CLAHE.
    enhanced_probability: float
    # The probability that the image is rotated by a quarter turn.
    rotated_probability: float
    # From -1 where the macula is certainly to the left of the disc, to 1 for the right.
    macula_x: float


@dataclass(frozen=True, kw_only=True)
class DiscDetection:
    # In image pixels; it extends beyond the field where the field's edge cuts the disc.
    contour: Contour
    # The probability that this is a disc.
    score: float
    # Its edge width divided by its radius.
    uncertainty: float
    blur: float
    # The output for the view in which it was found.
    view: LocatorOutput

    @property
    def is_confident(self) -> bool:
        return self.uncertainty < _CONFIDENT_UNCERTAINTY


def run_on_view(
    model: Network, pyramid: Pyramid, field: Contour, centre_xy_px: Any, side_px: float
) -> LocatorOutput:
    transform = make_transform(centre_xy_px, side_px, INPUT_SIZE_PX)
    rgb = pyramid.sample_view(transform, INPUT_SIZE_PX)
    if not is_in_field(field, transform, INPUT_SIZE_PX):
        rgb = mask_outside(rgb, make_field_mask(field, transform, INPUT_SIZE_PX))
    # The network always gets the brighter half on the left, for invariance to mirroring.
    left, right = (sum(cv2.sumElems(half)) for half in np.hsplit(rgb, 2))
    step = 1 if left >= right else -1
    maps, probabilities = model.run_inference(rgb if step == 1 else cv2.flip(rgb, 1))
    disc_logits, fovea_logits = np.ascontiguousarray(maps[..., ::step])
    return LocatorOutput(
        transform=transform,
        disc_logits=disc_logits,
        fovea_logits=fovea_logits,
        fundus_probability=probabilities["fundus"],
        blur=probabilities["blur"],
        enhanced_probability=probabilities["enhanced"],
        rotated_probability=probabilities["turned"],
        macula_x=step * (2 * probabilities["macula_right"] - 1),
    )


def run_on_field(model: Network, pyramid: Pyramid, field: Contour) -> LocatorOutput:
    low, high = field.min(axis=0), field.max(axis=0)
    return run_on_view(model, pyramid, field, (low + high) / 2, max(high - low))


def _measure_disc(view: LocatorOutput, centre_xy_px: Any, min_logit: float = 0) -> DiscDetection:
    inside = inference.cast_rays(view.disc_logits - np.float32(min_logit), centre_xy_px)
    radii_px = np.maximum(inference.compute_radii_px(inside), 3)
    return DiscDetection(
        contour=view.transform.to_photograph(inference.build_contour(centre_xy_px, radii_px)),
        score=float(inside[:, : max(1, int(radii_px.mean() / 2))].mean()),
        uncertainty=float(inference.compute_edge_widths_px(inside).mean() / radii_px.mean()),
        blur=view.blur,
        view=view,
    )


def confirm_disc(
    model: Network, pyramid: Pyramid, field: Contour, centre_xy_px: Any, diameter_px: float
) -> DiscDetection | None:
    """Run close-ups of a proposal until the view is centred and scaled on the disc."""
    disc = None
    for _ in range(_MAX_CLOSE_UPS):
        view = run_on_view(model, pyramid, field, centre_xy_px, CLOSE_VIEW_DIAMETERS * diameter_px)
        centres = inference.find_centroids(view.disc_logits)
        if not centres:
            return None
        disc = _measure_disc(view, centres[0])
        new_xy_px = geometry.get_centre_xy_px(disc.contour)
        new_diameter_px = geometry.get_diameter_px(disc.contour)
        change_px = max(np.hypot(*(new_xy_px - centre_xy_px)), abs(new_diameter_px - diameter_px))
        if change_px < 0.2 * diameter_px:
            break
        centre_xy_px, diameter_px = new_xy_px, new_diameter_px
    return disc


def _find_proposals(view: LocatorOutput) -> list[DiscDetection]:
    centres = inference.find_centroids(view.disc_logits - _PROPOSAL_LOGIT)[:_MAX_PROPOSALS]
    return [_measure_disc(view, centre, _PROPOSAL_LOGIT / 2) for centre in centres]


def are_distinct_discs(first: Contour, second: Contour) -> bool:
    """Whether two contours are disjoint and similar in size, as the discs of two images are."""
    smaller_px, larger_px = sorted(map(geometry.get_diameter_px, (first, second)))
    distance_px = np.hypot(*(geometry.get_centre_xy_px(first) - geometry.get_centre_xy_px(second)))
    return bool(distance_px > 1.1 * larger_px and larger_px < 2.5 * smaller_px)


def _confirm_proposals(
    model: Network, pyramid: Pyramid, field: Contour, proposals: list[DiscDetection]
) -> list[DiscDetection]:
    """Return the proposals that a close-up confirms, by ascending uncertainty."""
    discs: list[DiscDetection] = []
    for proposal in proposals[:_MAX_PROPOSALS]:
        contour = proposal.contour
        confident = next((disc.contour for disc in discs if disc.is_confident), None)
        if confident is not None and not (
            proposal.score > _MIN_SECOND_DISC_SCORE and are_distinct_discs(confident, contour)
        ):
            continue
        circle = geometry.get_centre_xy_px(contour), geometry.get_diameter_px(contour)
        if (disc := confirm_disc(model, pyramid, field, *circle)) and disc.score >= _MIN_SCORE:
            discs.append(disc)
    return sorted(discs, key=lambda disc: disc.uncertainty)


def find_discs(
    model: Network, pyramid: Pyramid, field: Contour, overview: LocatorOutput
) -> list[DiscDetection]:
    return _confirm_proposals(model, pyramid, field, _find_proposals(overview))


def find_fovea(
    overview: LocatorOutput, field: Contour, disc: Contour
) -> NDArray[np.float64] | None:
    """Return the fovea's centre, if the full-field view shows it."""
    probabilities = inference.sigmoid(overview.fovea_logits)
    # Row i has the x of the map's column i, and the y of its row i.
    cells_xy_px = overview.transform.to_photograph(inference.CELL_CENTRES_PX[:, None])
    dx, dy = ((cells_xy_px - geometry.get_centre_xy_px(disc)) / geometry.get_diameter_px(disc)).T
    z_x = (np.abs(dx) - _FOVEA_DISTANCE) / _FOVEA_SIGMAS[0]
    z_y = dy / _FOVEA_SIGMAS[1]
    # A shadow or a haemorrhage resembles a fovea, so weight by a prior on its position.
    weights = probabilities**2 * np.outer(np.exp(-0.5 * z_y**2), np.exp(-0.5 * z_x**2))
    row, column = divmod(cv2.GaussianBlur(weights, (0, 0), 1).argmax(), len(dx))
    if probabilities[row, column] < _MIN_FOVEA_PROBABILITY or abs(z_x[column]) >= 2:
        return None
    peak_distances = np.hypot.outer(dy - dy[row], dx - dx[column])
    weights = weights * (peak_distances < _FOVEA_RADIUS) + 1e-30
    xy_px = np.vecdot([weights.sum(axis=0), weights.sum(axis=1)], cells_xy_px.T) / weights.sum()
    return xy_px if geometry.contains_point(field, xy_px) else None


def search_tiles(model: Network, pyramid: Pyramid, field: Contour) -> DiscDetection | None:
    """Search 25 overlapping tiles: a dark disc amid atrophy is detectable only by its vessels."""
    low, high = field.min(axis=0), field.max(axis=0)
    centres = (low + (high - low) * fractions for fractions in product(_TILE_CENTRES, repeat=2))
    side_px = max(high - low) * _TILE_SIDE
    views = [run_on_view(model, pyramid, field, centre, side_px) for centre in centres]
    proposals = [proposal for view in views for proposal in _find_proposals(view)]
    proposals.sort(key=lambda proposal: (-round(proposal.score, 1), proposal.uncertainty))
    discs = _confirm_proposals(model, pyramid, field, proposals)
    return discs[0] if discs and discs[0].uncertainty < PLAUSIBLE_UNCERTAINTY else None
