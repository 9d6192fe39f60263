"""SLIC superpixels (Achanta et al.) and their features."""

from functools import cache

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from opticdisc.shared.domain.records import Rgb
from opticdisc.workers.methods.classical.imaging import SIDE_PX, Floats, View

# Each pixel's superpixel, numbered by the cell of the grid that seeded it.
type Labels = NDArray[np.intp]

_CELL_PX = 4
_CELLS = SIDE_PX // _CELL_PX
COUNT = _CELLS**2
# One cell's width counts as much as this difference of standardised colour.
_COMPACTNESS = 0.35
_HISTOGRAM_BINS = 6
_SURROUND_BLURS_CELLS = (1, 2, 4)
_NEIGHBOURS_AT_CELLS = (1, 3, 6)
_VESSEL_RINGS_CELLS = (3, 7)


def compute_labels(view: View) -> Labels:
    """Cluster the pixels by colour and position, with SLIC.

    A pixel is assigned to the seed of its own cell or of one of the eight around it, so an
    iteration is one small matrix product per cell.
    """
    order, positions, neighbours = _build_grid()
    points = np.vstack([view.channels.reshape(-1, 4).take(order, axis=0).T[:3], positions])
    by_cell = points.reshape(-1, COUNT, _CELL_PX**2)
    # Seeds start as the means of the cells, and move once: further iterations gain nothing.
    labels = _assign_seeds(by_cell, np.einsum("fcp->fc", by_cell), neighbours)
    sums = np.array([np.bincount(labels, row, COUNT) for row in points], np.float32)
    labels = _assign_seeds(by_cell, sums, neighbours)
    image = np.empty_like(labels)
    image[order] = labels
    return image.reshape(SIDE_PX, SIDE_PX)


def _assign_seeds(by_cell: Floats, sums: Floats, neighbours: Labels) -> Labels:
    seeds = sums / np.maximum(sums[-1], 1)
    # The nearest seed s has the greatest p·s - |s|²/2, and every point ends in a 1.
    seeds[-1] = np.where(sums[-1] > 0, -0.5 * (seeds[:-1] ** 2).sum(axis=0), -1e6)
    similarity = by_cell.transpose(1, 2, 0) @ seeds.T.take(neighbours, axis=0).mT
    return neighbours.take(similarity.argmax(axis=2) + 9 * np.arange(COUNT)[:, None]).ravel()


def count_pixels(labels: Labels) -> Labels:
    return np.bincount(labels.ravel(), minlength=COUNT)


def compute_means(labels: Labels, image: Floats) -> Floats:
    """Return the mean of each channel over each superpixel: (COUNT, channels)."""
    sums = [np.bincount(labels.ravel(), plane.ravel(), COUNT) for plane in cv2.split(image)]
    return (sums / np.maximum(count_pixels(labels), 1)).T.astype(np.float32, order="C")


def compute_features(view: View, labels: Labels) -> Floats:
    """Return a row of features for each superpixel. None of them encodes its position."""
    moments = compute_means(labels, cv2.merge([view.channels, view.channels**2]))
    means, squares = np.hsplit(moments, 2)
    variances = squares - means**2
    deviations = np.sqrt(np.maximum(variances, 0))
    # Superpixels stay near their seeds, so their means form a low-resolution image.
    fine = np.ascontiguousarray(means).reshape(_CELLS, _CELLS, -1)
    levels = [fine, *(cv2.GaussianBlur(fine, (0, 0), blur) for blur in _SURROUND_BLURS_CELLS)]
    neighbours = _compare_neighbours(*levels[:2])
    maps = [*np.diff(levels, axis=0), *neighbours, *_compute_convergence(view)]
    context = (image.reshape(COUNT, -1) for image in maps)
    histograms = _compute_histograms(view.rgb, labels)
    return np.hstack([*histograms, means, deviations, *context], dtype=np.float32)


def _compute_histograms(rgb: Rgb, labels: Labels) -> list[Floats]:
    """Return histograms of red, green, blue, hue and saturation, each equalised over the crop."""
    hue, saturation, _ = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV_FULL))
    first_bins, sizes = labels * _HISTOGRAM_BINS, np.maximum(count_pixels(labels), 1)[:, None]
    histograms = []
    # Hue is rotated by 180 degrees, or red would lie at both ends of its range.
    for channel in (*cv2.split(rgb), hue + 128, saturation):
        bins = first_bins + cv2.equalizeHist(channel) // -(-256 // _HISTOGRAM_BINS)
        counts = np.bincount(bins.ravel(), minlength=COUNT * _HISTOGRAM_BINS)
        histograms.append(counts.reshape(COUNT, -1) / sizes)
    return histograms


def _compare_neighbours(fine: Floats, blurred: Floats) -> list[Floats]:
    """Compare each superpixel with opposite pairs of others, invariantly to mirroring."""
    maps = []
    for step in _NEIGHBOURS_AT_CELLS:
        image = fine if step == 1 else blurred
        padded = cv2.copyMakeBorder(image, step, step, step, step, cv2.BORDER_REPLICATE)
        before, centre, after = slice(-2 * step), slice(step, -step), slice(2 * step, None)
        for pair in (
            (padded[centre, before], padded[centre, after]),
            (padded[before, centre], padded[after, centre]),
        ):
            maps += [np.minimum(*pair) - image, np.maximum(*pair) - image]
    return maps


def _compute_convergence(view: View) -> list[Floats]:
    """Return how strongly vessels converge on each cell: they do at a disc, not at atrophy."""
    vessels = cv2.GaussianBlur(cv2.extractChannel(view.channels, 3), (0, 0), 1)
    dx, dy = cv2.Sobel(vessels, -1, 1, 0), cv2.Sobel(vessels, -1, 0, 1)
    # Doubling the angle makes the gradients on a vessel's two sides add up rather than cancel.
    cos, sin = (
        cv2.resize(image, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
        for image in (dx * dx - dy * dy, 2 * dx * dy)
    )
    strength = np.sqrt(np.hypot(cos, sin) + 1e-3)
    return [
        cv2.filter2D(cos / strength, -1, ring_cos, borderType=cv2.BORDER_CONSTANT)
        + cv2.filter2D(sin / strength, -1, ring_sin, borderType=cv2.BORDER_CONSTANT)
        for ring_cos, ring_sin in map(_build_ring_kernels, _VESSEL_RINGS_CELLS)
    ]


@cache
def _build_ring_kernels(radius_cells: int) -> tuple[Floats, Floats]:
    y, x = np.indices((2 * radius_cells + 7,) * 2, np.float32) - (radius_cells + 3)
    squares = x * x + y * y + 1e-3
    weights = np.exp(-0.5 * ((np.sqrt(squares) - radius_cells) / 2) ** 2) / squares
    return (x * x - y * y) * weights, 2 * x * y * weights


@cache
def _build_grid() -> tuple[Labels, Floats, Labels]:
    """Return the pixels in the order of their cells, their (y, x, 1), and each cell's seeds."""
    pixels = np.arange(SIDE_PX**2).reshape(_CELLS, _CELL_PX, _CELLS, _CELL_PX)
    order = pixels.swapaxes(1, 2).ravel()
    yx = (np.array(np.divmod(order, SIDE_PX)) - (SIDE_PX - 1) / 2) * _COMPACTNESS / _CELL_PX
    cells = np.pad(np.arange(COUNT).reshape(_CELLS, _CELLS), 1, mode="edge")
    neighbours = sliding_window_view(cells, (3, 3)).reshape(COUNT, 9)
    return order, np.vstack([yx, np.ones(len(order))]).astype(np.float32), neighbours
