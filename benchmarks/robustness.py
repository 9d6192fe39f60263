"""Measures the CDR's change under benign transforms, and the status under destructive ones.

python -m benchmarks.robustness SET... [--split test] [--per-set 40]
"""

import argparse
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

import opticdisc
from opticdisc.evaluation import datasets
from opticdisc.evaluation.samples import map_in_parallel
from opticdisc.evaluation.tables import Table, compute_mean, format_number, format_percent
from opticdisc.shared.domain import geometry

_MIN_DISC_PX, _MIN_CROP_PX = 70, 200


def _resize_image(rgb, factor):
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return cv2.resize(rgb, None, fx=factor, fy=factor, interpolation=interpolation)


def _add_border(rgb, level):
    """Fill the black corners too, as some exports do."""
    is_dark = np.pad(rgb.max(axis=2) < 12, 40, constant_values=True)
    _, components = cv2.connectedComponents(is_dark.view(np.uint8))
    padded = np.pad(rgb, ((40, 40), (40, 40), (0, 0)))
    padded[components == components[0, 0]] = level
    return padded


def crop_around(rgb, centre_xy_px, half_size_px):
    (left, top), (right, bottom) = (
        np.maximum(centre_xy_px + offset_px, 0) for offset_px in (-half_size_px, half_size_px)
    )
    crop = rgb[round(top) : round(bottom), round(left) : round(right)]
    return _resize_image(crop, max(1, _MIN_CROP_PX / len(crop)))


def apply_benign_transforms(rgb, centre_xy_px, diameter_px):
    rows, columns, _ = rgb.shape
    return {
        f"shrunk to a disc of {_MIN_DISC_PX} px": _resize_image(
            rgb, min(1, _MIN_DISC_PX / diameter_px)
        ),
        "enlarged 1.5 times": _resize_image(rgb, 1.5),
        "padded": np.pad(rgb, ((rows // 10, 0), (columns // 4, columns // 7), (0, 0))),
        "mirrored": rgb[:, ::-1],
        "white border": _add_border(rgb, 255),
        "grey border": _add_border(rgb, 128),
        "JPEG quality 85": cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[
            1
        ].tobytes(),
        "cropped to 2 diameters": crop_around(rgb, centre_xy_px, diameter_px),
        "cropped to 1.2 diameters": crop_around(rgb, centre_xy_px, 0.6 * diameter_px),
    }


def apply_destructive_transforms(rgb, centre_xy_px, diameter_px):
    if centre_xy_px[0] > rgb.shape[1] / 2:
        rgb, centre_xy_px = rgb[:, ::-1], (rgb.shape[1] - centre_xy_px[0], centre_xy_px[1])
    factor = min(1, 100 / diameter_px)
    downscaled = _resize_image(rgb, factor)
    return {
        "nearly black": rgb // 16,
        "blurred by 6% of the disc": cv2.GaussianBlur(
            downscaled, (0, 0), 0.06 * diameter_px * factor
        ),
        "blurred by 15% of the disc": cv2.GaussianBlur(
            downscaled, (0, 0), 0.15 * diameter_px * factor
        ),
        "the field misses the disc": rgb[:, round(centre_xy_px[0] + 0.8 * diameter_px) :],
        "half of the disc cut off": rgb[:, round(centre_xy_px[0]) :],
        "a quarter of its height cut off": rgb[round(centre_xy_px[1] - diameter_px / 4) :],
    }


def analyse_transforms(label):
    _, reference = datasets.load_photograph(label)
    rgb = cv2.imread(label.image, cv2.IMREAD_COLOR_RGB)
    diameter_px = max(geometry.get_height_px(reference.disc), geometry.get_width_px(reference.disc))
    disc_geometry = np.array(reference.centre_xy_px), diameter_px
    cdr = opticdisc.analyse(label.image).cdr
    cdr_differences = {}
    for name, image in apply_benign_transforms(rgb, *disc_geometry).items() if cdr else ():
        cdr_differences[name] = abs((opticdisc.analyse(image).cdr or 0) - cdr)
    degraded_images = apply_destructive_transforms(rgb, *disc_geometry)
    return cdr_differences, {
        name: opticdisc.analyse(image).status for name, image in degraded_images.items()
    }


def parse_and_sample_labels(description, is_usable):
    """Return an evenly spaced sample of each set that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--per-set", type=int, default=40)
    options = parser.parse_args()
    labels = []
    for directory in options.sets:
        usable_labels = [
            label for label in datasets.read_set(directory, options.split) if is_usable(label)
        ]
        labels += usable_labels[:: max(1, len(usable_labels) // options.per_set)][: options.per_set]
    return labels


def main():
    labels = parse_and_sample_labels(__doc__, lambda label: label.mask)
    cdr_differences, statuses = defaultdict(list), defaultdict(list)
    for result in map_in_parallel(analyse_transforms, labels, None, "Changing"):
        for collected, values in zip((cdr_differences, statuses), result, strict=True):
            for name, value in values.items():
                collected[name].append(value)
    rows = [
        [
            name,
            format_percent(compute_mean(np.array(differences) <= 0.02)),
            format_number(np.quantile(differences, 0.95)),
        ]
        for name, differences in cdr_differences.items()
    ]
    print(Table(f"{len(labels)} photographs", ["", "CDR within 0.02", "95th percentile"], rows))
    names = ("ungradable", "review", "measured")
    rows = [
        [name, *(observed_statuses.count(status) for status in names)]
        for name, observed_statuses in statuses.items()
    ]
    print(Table("With no disc to measure", ["", *names], rows))


if __name__ == "__main__":
    main()
