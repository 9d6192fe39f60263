"""Distinct photographs derived from scikit-image's CC0 retina, deterministic for each seed."""

import functools
import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from skimage import data

SIZE_PX = 640
# The centre of the retina's disc, as fractions of the image size.
_DISC_XY = (0.16, 0.455)
_DISC_RADIUS = 0.065
# As a fraction of the disc's radius.
_CUP_RADIUS = 0.5


@functools.cache
def _load_retina(size_px):
    return cv2.resize(data.retina(), (size_px, size_px), interpolation=cv2.INTER_AREA)


def _scale_cup(rgb, factor):
    """Scale the cup by `factor`, compressing the rim so that the disc keeps its size."""
    if factor == 1:
        return rgb
    centre_px, radius_px = np.multiply(_DISC_XY, len(rgb)), _DISC_RADIUS * len(rgb)
    offsets_px = np.dstack(np.mgrid[: len(rgb), : len(rgb)][::-1]) - centre_px
    radii = np.linalg.norm(offsets_px, axis=2, keepdims=True) / radius_px + 1e-9
    source_radii = np.interp(radii, [0, _CUP_RADIUS * factor, 1, 99], [0, _CUP_RADIUS, 1, 99])
    source_xy_px = (centre_px + offsets_px * source_radii / radii).astype(np.float32)
    return cv2.remap(rgb, source_xy_px, None, cv2.INTER_CUBIC)


def _make_warp_matrix(seed, size_px):
    generator = np.random.default_rng([seed, 0])
    centre_px = (size_px - 1) / 2
    matrix = cv2.getRotationMatrix2D(
        (centre_px, centre_px), generator.uniform(-12, 12), generator.uniform(0.92, 1.0)
    )
    return matrix if seed % 2 == 0 else matrix * [[-1], [1]] + [[0, 0, size_px - 1], [0, 0, 0]]


def make_photograph(seed=0, size_px=SIZE_PX, cup_factor=1):
    """Return RGB pixels: the retina rotated, scaled, tinted and, for an odd seed, mirrored."""
    retina = _scale_cup(_load_retina(size_px), cup_factor)
    rotated = cv2.warpAffine(retina, _make_warp_matrix(seed, size_px), (size_px, size_px))
    gains = np.random.default_rng([seed, 1]).uniform(0.88, 1.0, 3)
    return cv2.transform(rotated, np.diag(gains))


def get_rotation_deg(seed):
    """Return the counter-clockwise rotation of the photograph for an even `seed`."""
    cos, sin = _make_warp_matrix(seed, SIZE_PX)[0, :2]
    return np.degrees(np.arctan2(sin, cos))


def get_disc_xy_px(seed=0, size_px=SIZE_PX):
    """Return a point near the centre of the disc in the photograph for `seed`."""
    return _make_warp_matrix(seed, size_px) @ [*np.multiply(_DISC_XY, size_px), 1]


def encode_image(rgb, file_format="JPEG"):
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, file_format, quality=90)
    return file.getvalue()


def make_jpeg(seed=0, size_px=SIZE_PX):
    return encode_image(make_photograph(seed, size_px))


def generate_copies(originals, count, first_index=0):
    """Yield (name, bytes) of distinct JPEGs, made cheaply by inserting a comment segment."""
    for index in range(first_index, first_index + count):
        original = originals[index % len(originals)]
        yield (
            f"{index:07}.jpg",
            b"%s\xff\xfe\x00\x0c%010d%s" % (original[:2], index, original[2:]),
        )


def write_photographs(directory, count, *, first_seed=0, size_px=SIZE_PX):
    """Write 00000.jpg and so on, named after their seeds, and return their paths."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    paths = {
        seed: Path(directory, f"{seed:05}.jpg") for seed in range(first_seed, first_seed + count)
    }
    for seed, path in paths.items():
        path.write_bytes(make_jpeg(seed, size_px))
    return list(paths.values())
