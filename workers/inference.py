"""Running the two networks, and extracting contours from their logit maps."""

import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain.geometry import CONTOUR_POINT_COUNT
from opticdisc.shared.domain.records import Contour, Rgb

INPUT_SIZE_PX = 160
# A map has one cell for this many pixels of the network's input.
MAP_STRIDE_PX = 4
CELL_CENTRES_PX = np.arange((MAP_STRIDE_PX - 1) / 2, INPUT_SIZE_PX, MAP_STRIDE_PX)
# The ONNX metadata key that lists the names of the `summary` output.
SUMMARY_KEY = "summary"
_RAY_STEP_PX = 1.0
RAY_ANGLES_RAD = np.arange(CONTOUR_POINT_COUNT) * (2 * np.pi / CONTOUR_POINT_COUNT)
RAY_DIRECTIONS = np.column_stack([np.cos(RAY_ANGLES_RAD), np.sin(RAY_ANGLES_RAD)])
_DISTANCES_PX = np.arange(_RAY_STEP_PX / 2, 88, _RAY_STEP_PX)
# (x or y, rays, steps)
_RAYS_CELLS = (RAY_DIRECTIONS.T[..., None] * _DISTANCES_PX / MAP_STRIDE_PX).astype("f4", order="C")


class Network:
    """An ONNX model on one thread, since parallelism comes from processes."""

    def __init__(self, path: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        # Imported here: it takes 28 ms, which commands that run no model need not spend.
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"]
        )
        self._summary_names = self._session.get_modelmeta().custom_metadata_map[SUMMARY_KEY].split()

    def run_inference(self, rgb: Rgb) -> tuple[NDArray[np.float32], dict[str, float]]:
        """Return the logit maps, and the image-level probabilities by name."""
        maps, summary = self._session.run(None, {"rgb": np.ascontiguousarray(rgb[None])})
        return maps[0], dict(zip(self._summary_names, sigmoid(summary[0]).tolist(), strict=True))


def sigmoid(logits: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def find_centroids(logits: NDArray[np.float32]) -> list[NDArray[np.float64]]:
    """Return the centroid of each connected component in input pixels, by descending logit sum."""
    count, labels, _, centres = cv2.connectedComponentsWithStats((logits > 0).view(np.uint8))
    weights = np.bincount(labels.astype(np.intp).ravel(), np.maximum(logits, 0).ravel(), count)[1:]
    return [(centres[1 + i] + 0.5) * MAP_STRIDE_PX - 0.5 for i in np.argsort(-weights)]


def cast_rays(logits: NDArray[np.float32], origin_xy_px: Any) -> NDArray[np.float32]:
    """Return the probability of being inside the object, as (rays, steps from the origin)."""
    x, y = ((origin_xy_px + 0.5) / MAP_STRIDE_PX - 0.5).tolist()
    xs, ys = _RAYS_CELLS[0] + x, _RAYS_CELLS[1] + y
    samples = cv2.remap(logits, xs, ys, cv2.INTER_LINEAR, borderValue=-20)
    return sigmoid(np.minimum.accumulate(samples, axis=1))


def compute_radii_px(inside: NDArray[np.float32]) -> NDArray[np.float32]:
    """Unlike a threshold at 0.5, the expected radius varies smoothly with the image."""
    return inside.sum(axis=-1) * _RAY_STEP_PX


def compute_edge_widths_px(inside: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the edge width along each ray: the scale of a logistic edge."""
    return (inside * (1 - inside)).sum(axis=-1) * _RAY_STEP_PX


def build_contour(origin_xy_px: Any, radii_px: NDArray[Any]) -> Contour:
    return origin_xy_px + RAY_DIRECTIONS * radii_px[:, None]
