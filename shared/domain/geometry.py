"""Polygon contours: sizes, overlaps, and conversion to and from masks."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain.records import Contour

CONTOUR_POINT_COUNT = 96
# Overlaps are integrated over this many scan lines, with exact intersections on each.
_SCAN_LINES = 128


def get_area_px2(contour: Contour) -> float:
    return float(cv2.contourArea(contour.astype(np.float32)))


def get_diameter_px(contour: Contour) -> float:
    """Return the diameter of the circle of equal area."""
    return float(2 * np.sqrt(get_area_px2(contour) / np.pi))


def get_centre_xy_px(contour: Contour) -> NDArray[np.float64]:
    """Return the centre of the enclosed area."""
    moments = cv2.moments(contour.astype(np.float32))
    if moments["m00"] == 0:
        return contour.mean(axis=0, dtype=np.float64)
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"]


def get_height_px(contour: Contour) -> float:
    return float(np.ptp(contour[:, 1]))


def get_width_px(contour: Contour) -> float:
    return float(np.ptp(contour[:, 0]))


def contains_point(contour: Contour, point_xy_px: Any) -> bool:
    x_px, y_px = map(float, point_xy_px)
    return cv2.pointPolygonTest(contour.astype(np.float32), (x_px, y_px), False) >= 0


def make_ellipse(
    centre_xy_px: Any,
    semi_axes_px: Any,
    angle_rad: float = 0.0,
    point_count: int = CONTOUR_POINT_COUNT,
) -> Contour:
    """Return an ellipse whose first semi-axis is rotated by `angle_rad` from x towards y."""
    phases_rad = np.arange(point_count) * (2 * np.pi / point_count)
    uv_px = np.column_stack([np.cos(phases_rad), np.sin(phases_rad)]) * semi_axes_px
    cos, sin = np.cos(angle_rad), np.sin(angle_rad)
    return uv_px @ np.array([[cos, sin], [-sin, cos]]) + centre_xy_px


def fit_ellipse(points_xy_px: Contour) -> Contour:
    """Return the direct least-squares ellipse (Fitzgibbon et al.)."""
    centre_xy_px, axes_px, angle_deg = cv2.fitEllipseDirect(points_xy_px.astype(np.float32))
    return make_ellipse(centre_xy_px, np.divide(axes_px, 2), np.deg2rad(angle_deg))


def resample_contour(contour: Contour, point_count: int = CONTOUR_POINT_COUNT) -> Contour:
    """Return `point_count` points spaced evenly along the contour."""
    closed = np.vstack([contour, contour[:1]])
    arc_px = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(closed, axis=0).T))])
    targets_px = np.arange(point_count) * (arc_px[-1] / point_count)
    return np.column_stack([np.interp(targets_px, arc_px, axis) for axis in closed.T])


def compute_radii_px(contour: Contour, origin_xy_px: Any, angles_rad: Any) -> NDArray[np.float64]:
    """Return the distance from a point inside the contour to the contour, at each angle."""
    x_px, y_px = (contour - origin_xy_px).T
    vertices_rad = np.arctan2(y_px, x_px, dtype=float)
    return np.interp(angles_rad, vertices_rad, np.hypot(x_px, y_px), period=2 * np.pi)


def compute_exit_distances_px(
    contour: Contour, origin_xy_px: Any, angles_rad: Any
) -> NDArray[np.float64]:
    """Return the distance along each ray to its last crossing of `contour`; 0 if it has none.

    Unlike `compute_radii_px`, this allows an origin outside the contour.
    """
    closed = (np.vstack([contour, contour[:1]]) - origin_xy_px).T
    cos, sin = np.cos(angles_rad), np.sin(angles_rad)
    along, across = np.column_stack([cos, sin]) @ closed, np.column_stack([-sin, cos]) @ closed
    ray, edge = np.nonzero(np.diff(across > 0))
    fraction = across[ray, edge] / (across[ray, edge] - across[ray, edge + 1])
    distances_px = np.zeros(len(cos))
    crossings_px = (1 - fraction) * along[ray, edge] + fraction * along[ray, edge + 1]
    np.maximum.at(distances_px, ray, crossings_px)
    return distances_px


def compute_major_axis(contour: Contour) -> tuple[float, float]:
    """Return the major to minor axis ratio, and the major axis's angle from x towards y.

    Both are those of the ellipse with the same second moments. The angle is in radians.
    """
    moments = cv2.moments(contour.astype(np.float32))
    total = moments["mu20"] + moments["mu02"]
    anisotropy = complex(moments["mu20"] - moments["mu02"], 2 * moments["mu11"])
    ratio = np.sqrt((total + abs(anisotropy)) / max(total - abs(anisotropy), 1e-9))
    return float(ratio), float(np.angle(anisotropy) / 2)


def clip_contour(inner: Contour, outer: Contour) -> Contour:
    """Project the points of `inner` that lie outside `outer` onto it, towards its centre."""
    origin_xy_px = get_centre_xy_px(outer)
    offsets_px = inner - origin_xy_px
    limits_px = compute_radii_px(
        outer, origin_xy_px, np.arctan2(offsets_px[:, 1], offsets_px[:, 0])
    )
    lengths_px = np.maximum(np.hypot(*offsets_px.T), 1e-9)
    return origin_xy_px + offsets_px * np.minimum(1, limits_px / lengths_px)[:, None]


def compute_spans(contour: Contour, rows_y_px: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the minimum and maximum x of `contour` on each of the ascending `rows_y_px`.

    A row that misses it has (inf, -inf). Discs and cups are nearly convex, so one span is enough.
    """
    start, end = contour, np.concatenate([contour[1:], contour[:1]])
    first, last = np.sort(np.searchsorted(rows_y_px, [start[:, 1], end[:, 1]]), axis=0)
    row_counts = last - first
    edge = np.repeat(np.arange(len(contour)), row_counts)
    row = np.arange(len(edge)) + (first - (np.cumsum(row_counts) - row_counts))[edge]
    (x0, y0), (x1, y1) = start[edge].T, end[edge].T
    x_px = x0 + (rows_y_px[row] - y0) * (x1 - x0) / (y1 - y0)
    left, right = np.full(len(rows_y_px), np.inf), np.full(len(rows_y_px), -np.inf)
    np.minimum.at(left, row, x_px)
    np.maximum.at(right, row, x_px)
    return left, right


def compute_iou_matrix(contours: list[Contour]) -> NDArray[np.float64]:
    """Return intersection over union for every pair, as a square matrix."""
    ys_px = np.concatenate([contour[:, 1] for contour in contours]).astype(np.float64)
    rows_y_px = ys_px.min() + (np.arange(_SCAN_LINES) + 0.5) * np.ptp(ys_px) / _SCAN_LINES
    left, right = np.stack([compute_spans(contour, rows_y_px) for contour in contours], axis=1)
    widths_px = np.minimum(right[:, None], right) - np.maximum(left[:, None], left)
    intersection = np.maximum(widths_px, 0).sum(axis=2)
    areas = np.diag(intersection)
    return intersection / np.maximum(areas[:, None] + areas - intersection, 1e-9)


def fill_contour(
    contour: Contour, shape: tuple[int, int], top_left_xy_px: Any = (0, 0)
) -> NDArray[Any]:
    """Return the boolean window of pixels whose centres lie inside the contour."""
    spans_px = compute_spans(contour, np.arange(shape[0]) + top_left_xy_px[1])
    starts, ends = np.ceil(np.subtract(spans_px, top_left_xy_px[0])).astype(np.float32)[..., None]
    columns = np.arange(shape[1], dtype=np.float32)
    return (columns >= starts) & (columns < ends)


def trace_contour(mask: NDArray[Any]) -> Contour | None:
    """Return the contour of the largest object of a mask, along its pixels' outer edges."""
    binary = mask.astype(bool, copy=False).view(np.uint8)
    contours, _ = cv2.findContours(binary, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    largest = max(contours, key=cv2.contourArea)
    left, top, columns, rows = cv2.boundingRect(largest)
    filled = np.zeros((rows, columns), np.uint8)
    cv2.drawContours(filled, [largest], -1, 1, cv2.FILLED, offset=(-left, -top))
    starts_px = filled.argmax(axis=1) - 0.5
    ends_px = columns - filled[:, ::-1].argmax(axis=1) - 0.5
    # The first and last rows extend to their outer edges, so the height equals the row count.
    row_indices = np.concatenate([[0], np.arange(rows), [rows - 1]])
    ys_px = np.concatenate([[-0.5], np.arange(rows), [rows - 0.5]])
    right_side = np.column_stack([ends_px[row_indices], ys_px])
    left_side = np.column_stack([starts_px[row_indices], ys_px])
    return np.vstack([right_side, left_side[::-1]]) + np.array([left, top])
