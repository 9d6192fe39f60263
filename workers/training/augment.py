"""Photometric augmentations that simulate other cameras and poor acquisition."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from opticdisc.shared.domain.records import Rgb

_LEVELS = np.arange(256, dtype=np.float32)[:, None] / 255
_LUMA = np.array([0.3, 0.59, 0.11])


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_smooth_noise(
    rng: Generator, shape: tuple[int, ...], cell_count: int
) -> NDArray[np.float32]:
    """Return noise of about unit variance that varies over 1 / `cell_count` of the image."""
    coarse = rng.standard_normal((cell_count, cell_count, *shape[2:]), dtype=np.float32)
    return np.asarray(cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC))


def jitter_colour(rgb: Rgb, rng: Generator, strength: float) -> Rgb:
    """Change the lighting, the sensor's colours and the tone curve; `strength` is up to 1."""
    log_gain = generate_smooth_noise(rng, rgb.shape[:2], 3) * rng.uniform(0, 0.22 * strength)
    rgb = cv2.multiply(rgb, cv2.merge([np.exp(log_gain)] * 3), dtype=cv2.CV_8U)
    saturation = np.exp(rng.uniform(-0.6, 0.35) * strength)
    mixing = saturation * np.eye(3) + (1 - saturation) * _LUMA
    rgb = cv2.transform(rgb, mixing + rng.normal(0, 0.05 * strength, (3, 3)))

    gamma = np.exp((rng.uniform(-0.45, 0.45) + rng.uniform(-0.2, 0.2, 3)) * strength)
    curve = _LEVELS**gamma
    # Fundus cameras differ most in the retina's green and blue levels.
    means = (np.maximum(cv2.mean(rgb)[:3], 4) / 255) ** gamma
    red = rng.uniform(0.25, 0.95)
    green = red * rng.uniform(0.35, 0.85)
    target_means = np.array([red, green, green * rng.uniform(0.1, 1.1)])
    curve = curve * np.clip(target_means / means, 0.15, 3) ** (strength * rng.uniform(0.3, 1))
    if rng.random() < 0.3:
        haze = rng.uniform(0, 0.45 * strength)
        curve = curve * (1 - haze) + haze * rng.uniform(0.3, 0.7) * rng.uniform(0.7, 1, 3)
    if rng.random() < 0.3:
        curve = np.tanh(curve * 1.2)
    rgb = cv2.LUT(rgb, np.clip(curve * 255 + 0.5, 0, 255).astype(np.uint8)[:, None])
    if rng.random() < 0.15 * strength:
        local_mean = cv2.blur(rgb, (41, 41))
        gain = rng.uniform(0.3, 1)
        rgb = cv2.addWeighted(rgb, 1 + gain, local_mean, -gain, 0)
    return rgb


def flatten_pallor(rgb: Rgb, disc: NDArray[np.uint8], fraction: float) -> Rgb:
    """Even out the colour of the disc (0 to 255 in `disc`) by `fraction`, so that only the vessels
    indicate the cup."""
    small_rgb = cv2.resize(rgb, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    small_disc = cv2.resize(disc, small_rgb.shape[1::-1], interpolation=cv2.INTER_AREA)
    without_vessels = cv2.morphologyEx(small_rgb, cv2.MORPH_CLOSE, np.ones((3, 3)))
    tissue = np.log(apply_blur(without_vessels, 1) + 8.0)
    disc_weight = (apply_blur(small_disc, 1.5)[..., None] / 255) ** 2
    excess = (tissue - cv2.mean(tissue, small_disc)[:3]) * disc_weight
    gain = cv2.resize(np.exp(-fraction * excess).astype(np.float32), rgb.shape[1::-1])
    return cv2.multiply(rgb, gain, dtype=cv2.CV_8U)


def apply_clahe(rgb: Rgb, rng: Generator, clip_limit: float, tile_count: int) -> Rgb:
    """Apply CLAHE to one of: each RGB channel, the HSV value, the Lab lightness."""
    clahe = cv2.createCLAHE(clip_limit, (tile_count, tile_count))
    variant = rng.integers(3)
    if variant == 0:
        return cv2.merge([clahe.apply(channel) for channel in cv2.split(rgb)])
    from_rgb, to_rgb, index = (
        (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB, 2),
        (cv2.COLOR_RGB2LAB, cv2.COLOR_LAB2RGB, 0),
    )[variant - 1]
    converted = cv2.cvtColor(rgb, from_rgb)
    converted[..., index] = clahe.apply(cv2.extractChannel(converted, index))
    return cv2.cvtColor(converted, to_rgb)


def apply_blur(rgb: Rgb, sigma_px: float) -> Rgb:
    return cv2.GaussianBlur(rgb, (0, 0), sigma_px) if sigma_px > 0.3 else rgb


def add_artefacts(rgb: Rgb, rng: Generator, strength: float) -> Rgb:
    """Add sensor and file artefacts: sharpening, noise, low resolution and JPEG compression."""
    size = rgb.shape[1::-1]
    is_downscaled = rng.random() < 0.35 * strength
    if is_downscaled:
        factor = rng.uniform(0.5, 0.9)
        rgb = cv2.resize(rgb, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    if rng.random() < 0.35:
        gain = rng.uniform(0.2, 1.2)
        rgb = cv2.addWeighted(rgb, 1 + gain, apply_blur(rgb, rng.uniform(0.7, 2)), -gain, 0)
    if rng.random() < 0.5:
        amplitude = rng.integers(1, 2 + int(8 * strength))
        noise = rng.integers(-amplitude, amplitude + 1, rgb.shape, np.int8)
        rgb = cv2.add(rgb, noise, dtype=cv2.CV_8U)
    if rng.random() < 0.5:
        quality = int(rng.uniform(95 - 55 * strength, 96))
        _, jpeg = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
        rgb = cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)  # type: ignore[assignment]
    return cv2.resize(rgb, size, interpolation=cv2.INTER_CUBIC) if is_downscaled else rgb


def draw_non_fundus(rng: Generator, size_px: int) -> Rgb:
    """Return a negative example: overlapping shapes, which have the statistics of natural images,
    or a hard negative: a bright spot on orange without vessels."""
    is_warm = rng.random() < 0.5

    def sample_colour() -> list[float]:
        if not is_warm:
            return (rng.uniform(0, 255) + rng.normal(0, 45, 3)).tolist()
        return (rng.uniform(40, 280) * np.cumprod([1, *rng.uniform(0.35, 0.95, 2)])).tolist()

    rgb: Rgb = np.full((size_px, size_px, 3), np.clip(sample_colour(), 0, 255), np.uint8)
    for _ in range(int(sample_log_uniform(rng, 0.5, 150))):
        x, y = rng.integers(0, size_px, 2).tolist()
        a, b = (int(sample_log_uniform(rng, 2, size_px / 2)) for _ in range(2))
        shape_index = rng.integers(5)
        if shape_index == 0:
            cv2.rectangle(rgb, (x - a, y - b), (x + a, y + b), sample_colour(), cv2.FILLED)
        elif shape_index == 1:
            end = rng.integers(0, size_px, 2).tolist()
            cv2.line(rgb, (x, y), end, sample_colour(), int(rng.integers(1, 5)), cv2.LINE_AA)
        else:
            axes, angle = (a, b if shape_index == 2 else a), rng.uniform(0, 180)
            cv2.ellipse(rgb, (x, y), axes, angle, 0, 360, sample_colour(), cv2.FILLED, cv2.LINE_AA)
    if rng.random() < 0.5:
        centre = rng.integers(size_px // 5, 4 * size_px // 5, 2).tolist()
        radius = int(sample_log_uniform(rng, 0.04, 0.35) * size_px)
        cv2.circle(rgb, centre, radius, (250, rng.uniform(160, 240), rng.uniform(60, 200)), -1)
        cv2.circle(rgb, centre, int(radius * rng.uniform(0, 0.7)), (255, 245, 200), -1)
    if rng.random() < 0.6:
        grid = np.mgrid[:size_px, :size_px][::-1].transpose(1, 2, 0).astype(np.float32)
        displacement = generate_smooth_noise(
            rng, grid.shape, int(rng.integers(3, 16))
        ) * rng.uniform(0, 10)
        rgb = cv2.remap(rgb, grid + displacement, None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
    for _ in range(rng.integers(4)):
        shape = rgb.shape if rng.random() < 0.3 else rgb.shape[:2]
        texture = generate_smooth_noise(rng, shape, int(sample_log_uniform(rng, 4, size_px)))
        texture = texture.reshape(size_px, size_px, -1) * sample_log_uniform(rng, 2, 40)
        rgb = np.clip(rgb + texture, 0, 255).astype(np.uint8)
    return apply_blur(rgb, sample_log_uniform(rng, 0.2, 2))
