"""Synthetic myopic atrophy, since the labelled sets contain few severe cases."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from opticdisc.shared.domain.records import Rgb
from opticdisc.workers.training.augment import generate_smooth_noise, sample_log_uniform


def _generate_patch(
    rng: Generator, size_px: int, centre_xy_px: Any, radius_px: float
) -> NDArray[Any]:
    """Return each pixel's signed distance to the edge of a noisy ellipse; negative outside."""
    rows, columns = np.mgrid[:size_px, :size_px].astype(np.float32)
    stretch = float(np.exp(rng.normal(0.05, 0.15)))
    x_px, y_px = map(float, centre_xy_px)
    distance_px = np.hypot((columns - x_px) * stretch, (rows - y_px) / stretch)
    cell_count = int(np.clip(size_px / radius_px * rng.uniform(1, 3), 3, 40))
    edge_noise = generate_smooth_noise(rng, distance_px.shape, cell_count) * rng.uniform(0.02, 0.12)
    return radius_px * (1 + edge_noise) - distance_px


def draw_atrophy(
    rgb: Rgb, disc: NDArray[np.uint8], disc_xy_px: Any, radius_px: float, rng: Generator
) -> Rgb:
    """Expose the sclera beside or around the disc (0 to 255 in `disc`), and in other patches.

    `rgb` is only multiplied by a gain, so vessels continue across the patches as real ones do.
    """
    size_px = len(rgb)
    extent_px = radius_px * sample_log_uniform(rng, 0.15, 2)
    angle = rng.integers(2) * np.pi + rng.normal(0, 0.6)
    shift_px = extent_px * rng.uniform(0.2, 1.3) * np.array([np.cos(angle), np.sin(angle)])
    depth_px = _generate_patch(rng, size_px, disc_xy_px + shift_px, radius_px + extent_px)
    for _ in range(rng.integers(4) if radius_px < size_px / 6 else 0):
        centre_xy_px = rng.uniform(0.15, 0.85, 2) * size_px
        patch_radius_px = radius_px * sample_log_uniform(rng, 0.4, 2)
        patch_depth_px = _generate_patch(rng, size_px, centre_xy_px, patch_radius_px)
        depth_px = np.maximum(depth_px, patch_depth_px)
    edge_px = max(radius_px * sample_log_uniform(rng, 0.03, 0.3), 0.7)
    exposure = np.clip(depth_px / edge_px, 0, 1)
    disc_weight = cv2.GaussianBlur(disc, (0, 0), max(radius_px * rng.uniform(0.03, 0.14), 0.5))
    disc_weight = disc_weight.astype(np.float32) / 255
    atrophy_weight = exposure * (1 - disc_weight)
    if atrophy_weight.max() < 0.5:
        return rgb

    retina_rgb = np.array(cv2.mean(rgb, (atrophy_weight > 0.5).view(np.uint8))[:3]) + 8
    green = rng.uniform(0.55, 0.9)
    red = min(retina_rgb[0] * sample_log_uniform(rng, 0.85, 1.7), 235)
    sclera_rgb = red * np.array([1, green, green * green * 0.85])
    noise_cell_count = int(np.clip(size_px / radius_px * rng.uniform(2, 7), 4, size_px // 2))
    texture = generate_smooth_noise(rng, disc.shape, noise_cell_count)
    pigment = np.maximum(texture - rng.uniform(0, 2), 0) * (0.25 + np.exp(-np.abs(depth_px) / 3))
    shade = texture * rng.uniform(0, 0.08) + pigment * rng.uniform(0, 0.6)
    # The disc is darker than the exposed sclera around it.
    disc_attenuation = disc_weight * exposure * rng.uniform(0, 0.45)
    gains = [
        np.exp(atrophy_weight * (float(log_gain) - shade) - disc_attenuation * weight)
        for log_gain, weight in zip(np.log(sclera_rgb / retina_rgb), (0.7, 1, 1), strict=True)
    ]
    return cv2.multiply(rgb, cv2.merge(gains), dtype=cv2.CV_8U)
