"""EHT: the elliptical Hough transform (Cheng et al., section II-C)."""

from collections.abc import Sequence
from pathlib import Path

from opticdisc.shared.domain.records import Rgb, Segmentation, TrainingExample
from opticdisc.workers.methods.classical import edges, fitting, hough, imaging
from opticdisc.workers.methods.classical.edges import EdgeModel

MODEL_FILE = "eht.npz"


def load(path: Path) -> EdgeModel:
    return fitting.load_model(EdgeModel, path)


def segment(rgb: Rgb, model: EdgeModel) -> Segmentation | None:
    """Return the ellipse with the most votes. The confidence is its fraction of votes (eq. 10)."""
    points = edges.find_edges(imaging.get_view(rgb), model)
    circle = hough.find_circle(points)
    if circle is None:
        return None
    ellipse = hough.find_ellipse(points, circle)
    return Segmentation(disc=ellipse.to_contour(), confidence=ellipse.votes)


def fit(examples: Sequence[TrainingExample], path: Path) -> None:
    fitting.save_model(edges.fit_edge_model(fitting.vary_exposure(examples)), path)
