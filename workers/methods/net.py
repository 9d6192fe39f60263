"""A small network for the disc and the cup. `opticdisc.workers.training` trains it."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import CROP_SIZE_PX, Contour, Rgb, Segmentation
from opticdisc.workers import inference
from opticdisc.workers.methods import quality

MODEL_FILE = "net.onnx"
# The network's image-level probabilities, in the order of its output.
SUMMARY_NAMES = ("macula_right", "macula_below")
# If no cup logit reaches this value, the map is offset so that its maximum does.
_MIN_CUP_PEAK_LOGIT = 1.0

# The network's input is the centre of the crop, which holds the disc and costs a third less.
_MARGIN_PX = (CROP_SIZE_PX - inference.INPUT_SIZE_PX) // 2
# The rays that set the height: within 45 degrees of up or down.
_IS_VERTICAL = np.abs(inference.RAY_DIRECTIONS[:, 1]) > 0.7


load = inference.Network


def _run_with_mirror(rgb: Rgb, model: inference.Network) -> tuple[NDArray[np.float32], float]:
    """Return logits as (view, disc or cup, row, column), and the macula's direction along x.

    The second view is the mirror image, so that a left and a right eye are measured alike.
    """
    rgb = rgb[_MARGIN_PX:-_MARGIN_PX, _MARGIN_PX:-_MARGIN_PX]
    original, original_summary = model.run_inference(rgb)
    mirrored, mirror_summary = model.run_inference(cv2.flip(rgb, 1))
    macula_x = original_summary["macula_right"] - mirror_summary["macula_right"]
    return np.stack([original, mirrored[..., ::-1]]), macula_x


def _blend_with_ellipse(origin_xy_px: Any, radii_px: NDArray[Any]) -> Contour:
    """Average the contour with its fitted ellipse: some graders draw ellipses, others freehand."""
    contour = inference.build_contour(origin_xy_px, np.maximum(radii_px, 1))
    ellipse_radii_px = geometry.compute_radii_px(
        geometry.fit_ellipse(contour), origin_xy_px, inference.RAY_ANGLES_RAD
    )
    return inference.build_contour(origin_xy_px, (radii_px + ellipse_radii_px) / 2)


def _extract_contour(views: NDArray[Any]) -> tuple[Contour, NDArray[Any], NDArray[Any]] | None:
    """Return the contour and, for each ray, the edge width and the difference between the views."""
    centres = inference.find_centroids(views.mean(axis=0))
    if not centres:
        return None
    inside = np.stack([inference.cast_rays(view, centres[0]) for view in views])
    radii_px = inference.compute_radii_px(inside)
    contour = _blend_with_ellipse(centres[0] + _MARGIN_PX, radii_px.mean(axis=0))
    return contour, inference.compute_edge_widths_px(inside.mean(axis=0)), np.ptp(radii_px, axis=0)


def segment(rgb: Rgb, model: inference.Network) -> Segmentation | None:
    maps, macula_x = _run_with_mirror(rgb, model)
    # A healthy disc may have hardly any cup. It then gets a small one, and so a small CDR.
    offset = max(0.0, _MIN_CUP_PEAK_LOGIT - float(maps[:, 1].mean(axis=0).max()))
    disc_result, cup_result = _extract_contour(maps[:, 0]), _extract_contour(maps[:, 1] + offset)
    if disc_result is None:
        return None
    disc, disc_edge_px, _ = disc_result
    radius_px = max(geometry.get_diameter_px(disc) / 2, 1)
    features = {"macula_x": macula_x, **quality.assess_quality(rgb)}
    cup = None
    if cup_result is not None:
        cup, cup_edge_px, cup_spread_px = cup_result
        features["cup_doubt"] = float(cup_edge_px[_IS_VERTICAL].mean() / radius_px)
        features["cup_view_spread"] = float(cup_spread_px[_IS_VERTICAL].mean() / radius_px)
    # The expected overlap: a logistic edge of scale s has a mean error of 2 ln 2 s, and a relative
    # error in the radius is twice as large in the area.
    confidence = np.exp(-4 * np.log(2) * disc_edge_px.mean() / radius_px)
    return Segmentation(disc=disc, cup=cup, confidence=float(confidence), signals=features)
