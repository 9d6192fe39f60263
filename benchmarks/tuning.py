"""Scores a set's `test` split with the default policy, and after `tune` on `train` samples.

    python -m benchmarks.tuning fundus/rim-one-dl --photographs 15 40

For a held-out camera, set OPTICDISC_MODELS_DIR to a directory in build/models/without.
"""

import argparse
from pathlib import Path

import numpy as np

from opticdisc.evaluation import datasets
from opticdisc.evaluation.policy_metrics import compute_policy_metrics
from opticdisc.evaluation.samples import evaluate_labels
from opticdisc.evaluation.tables import Table, compute_mean, format_number, format_percent
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.settings import load_settings
from opticdisc.training.tuning import tune_policy

DRAW_COUNT = 11
COLUMNS = {
    "disc error": ("disc_error", format_percent),
    "cup error": ("cup_error", format_percent),
    "CDR error": ("cdr_error", format_number),
    "CDR bias": ("cdr_bias", lambda bias: format_number(bias, "+.3f")),
    "measured": ("measured", format_percent),
    "interval covers": ("covered", format_percent),
    "its width": ("interval_width", format_number),
}


def compute_metric_cells(policies, test):
    metrics = [compute_policy_metrics(policy, test) for policy in policies]
    return [
        format_value(
            np.median([compute_mean(getattr(policy_metrics, name)) for policy_metrics in metrics])
        )
        for name, format_value in COLUMNS.values()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--photographs", type=int, nargs="+", default=[40])
    options = parser.parse_args()
    models_directory, policy, rows = load_settings().models_dir, load_policy(), []
    for directory in options.sets:
        train, test = (
            evaluate_labels(datasets.read_set(directory, split), models_directory, None)
            for split in ("train", "test")
        )
        rows.append([directory.name, "default", *compute_metric_cells([policy], test)])
        for count in options.photographs:
            seeds = range(DRAW_COUNT if count < len(train) else 1)
            sample_masks = (
                np.random.default_rng(seed).permutation(len(train)) < count for seed in seeds
            )
            tuned_policies = [tune_policy(policy, train.select_rows(mask)) for mask in sample_masks]
            rows.append(
                [
                    directory.name,
                    f"tuned on {min(count, len(train))}",
                    *compute_metric_cells(tuned_policies, test),
                ]
            )
    print(Table(f"The median of {DRAW_COUNT} random draws", ["set", "policy", *COLUMNS], rows))


if __name__ == "__main__":
    main()
