"""Measures the accuracy of `eye_seen` on crops, and its consistency under mirroring.

python -m benchmarks.sides SET... [--split test] [--per-set 40]

The crops are from full photographs whose laterality is known, from a fovea annotation or from a
disc far from the centre.
"""

import cv2
import numpy as np

import opticdisc
from benchmarks.robustness import crop_around, parse_and_sample_labels
from opticdisc.evaluation import datasets
from opticdisc.evaluation.samples import infer_visible_macula_side, map_in_parallel
from opticdisc.evaluation.tables import Table, compute_mean, format_percent
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.image_attributes import MACULA_SIDE_BY_LATERALITY

_CROP_DIAMETERS = (2.5, 1.4)


def score_views(label):
    """Return a score for each view: 1 if correct, -1 if incorrect and 0 if undetermined."""
    full_result = opticdisc.analyse(label.image)
    if not (
        expected_side := infer_visible_macula_side(
            datasets.load_photograph(label)[0], label, full_result.disc
        )
    ):
        return {}
    rgb = cv2.imread(label.image, cv2.IMREAD_COLOR_RGB)
    centre_xy_px, diameter_px = (
        geometry.get_centre_xy_px(full_result.disc),
        geometry.get_diameter_px(full_result.disc),
    )

    def get_predicted_side(result):
        return MACULA_SIDE_BY_LATERALITY.get(result.eye_seen, 0)

    mirrored_side = get_predicted_side(opticdisc.analyse(rgb[:, ::-1]))
    scores = {
        "whole": get_predicted_side(full_result) * expected_side,
        "whole, mirrored": -mirrored_side * expected_side,
    }
    for diameters in _CROP_DIAMETERS:
        crop = crop_around(rgb, centre_xy_px, diameters * diameter_px / 2)
        scores[f"cropped to {diameters} diameters"] = (
            get_predicted_side(opticdisc.analyse(crop)) * expected_side
        )
    return scores | {
        "the mirror image gets the mirrored answer": 1
        if mirrored_side == -get_predicted_side(full_result)
        else -1
    }


def main():
    labels = parse_and_sample_labels(__doc__, lambda label: True)
    scores = [
        image_scores
        for image_scores in map_in_parallel(score_views, labels, None, "Cropping")
        if image_scores
    ]
    scores_by_view = {
        view: np.array([image_scores[view] for image_scores in scores]) for view in scores[0]
    }
    rows = [
        [
            view,
            format_percent(compute_mean(view_scores == 1)),
            np.sum(view_scores == -1),
            np.sum(view_scores == 0),
        ]
        for view, view_scores in scores_by_view.items()
    ]
    print(Table(f"eye_seen on {len(scores)} photographs", ["", "right", "wrong", "unsure"], rows))


if __name__ == "__main__":
    main()
