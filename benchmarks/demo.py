"""Generates one day of a small clinic for `make demo`. No patient in it is real.

    python -m benchmarks.demo demo/made-photographs

Every image is scikit-image's CC0 retina: rotated, mirrored for the other eye, and with its cup
stretched or shrunk.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from tests.helpers import photographs

_SIZE_PX = 1000
# The scale factors of the right and left cups, by patient and date.
_CUP_FACTORS_BY_VISIT = {
    "made-1_2025-06-02": (1.0, 1.0),
    "made-2_2025-06-02": (0.85, 0.85),
    "made-3_2025-06-02": (1.7, 1.6),
    "made-4_2025-06-02": (1.42, 1.42),
    "made-5_2025-06-02": (1.0, None),
    "made-6_2024-05-27": (0.9, 1.0),
    "made-6_2025-06-02": (1.3, 1.0),
}


def generate_jpeg(seed, cup_factor):
    """If `cup_factor` is None, the image is blurred."""
    rgb = photographs.make_photograph(seed, _SIZE_PX, cup_factor or 1)
    if cup_factor is None:
        rgb = cv2.GaussianBlur(rgb, (0, 0), _SIZE_PX / 130)
    rgb = np.ascontiguousarray(rgb)
    cv2.putText(rgb, "MADE", (12, 30), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (150, 150, 150), 1)
    return photographs.encode_image(rgb)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, (visit, (right_factor, left_factor)) in enumerate(_CUP_FACTORS_BY_VISIT.items()):
        # The retina is a left eye, and an odd seed mirrors it.
        (output_directory / f"{visit}_R.jpg").write_bytes(
            generate_jpeg(2 * index + 1, right_factor)
        )
        (output_directory / f"{visit}_L.jpg").write_bytes(generate_jpeg(2 * index, left_factor))


if __name__ == "__main__":
    main()
