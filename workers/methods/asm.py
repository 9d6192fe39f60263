"""ASM: the active shape model (Yin et al.), with the confidence of Cheng et al."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour, Rgb, TrainingExample
from opticdisc.workers.methods.classical import active_shape, edges, fitting, hough, imaging
from opticdisc.workers.methods.classical.active_shape import ActiveShape
from opticdisc.workers.methods.classical.edges import EdgeModel
from opticdisc.workers.methods.classical.refined import RefinedSegmentation

MODEL_FILE = "asm.npz"

# After training on a few easy crops, max d would be so small that good results scored 0.
_MIN_DISTANCE_LIMIT_PX = 5.0


@dataclass(frozen=True, kw_only=True)
class AsmModel:
    edge_model: EdgeModel
    shape: ActiveShape
    # The maximum mean distance from landmarks to edges in training: the paper's 1 / alpha.
    greatest_distance_px: float


def load(path: Path) -> AsmModel:
    return fitting.load_model(AsmModel, path)


def segment(rgb: Rgb, model: AsmModel) -> RefinedSegmentation | None:
    """Return the fitted shape. The confidence measures its distance to edges (eq. 5 and 6)."""
    result = _search_shape(rgb, model.edge_model, model.shape)
    if result is None:
        return None
    circle, landmarks, distance_px = result
    confidence = max(0.0, 1 - distance_px / float(model.greatest_distance_px))
    return RefinedSegmentation(
        disc=geometry.fit_ellipse(landmarks), confidence=confidence, initial_contour=circle
    )


def fit(examples: Sequence[TrainingExample], path: Path) -> None:
    augmented = fitting.vary_exposure(examples)
    edge_model, shape = edges.fit_edge_model(augmented), active_shape.fit_active_shape(augmented)
    searches = (_search_shape(example.rgb, edge_model, shape) for example in augmented)
    max_px = max(_MIN_DISTANCE_LIMIT_PX, *(distance for *_, distance in filter(None, searches)))
    model = AsmModel(edge_model=edge_model, shape=shape, greatest_distance_px=max_px)
    fitting.save_model(model, path)


def _search_shape(
    rgb: Rgb, edge_model: EdgeModel, shape: ActiveShape
) -> tuple[Contour, Contour, float] | None:
    """Return the starting circle, the final landmarks, and their mean distance to an edge."""
    view = imaging.get_view(rgb)
    points = edges.find_edges(view, edge_model)
    circle = hough.find_circle(points)
    if circle is None:
        return None
    initial = shape.shapes.place_mean(circle.centre_xy_px, circle.radius_px)
    landmarks = shape.deform_shape(view, initial)
    x_px, y_px = landmarks.astype(np.float32).T[..., None]
    squares_px2 = (x_px - points.xy_px[:, 0]) ** 2 + (y_px - points.xy_px[:, 1]) ** 2
    return circle.to_contour(), landmarks, float(np.sqrt(squares_px2.min(axis=1)).mean())
