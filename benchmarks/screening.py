"""Scores flags, actions, change and alignment on labelled sets, through `opticdisc run`.

    python -m benchmarks.screening SETS --out scratch/ --split test

SETS contains the directories eyepacs and grape, and any that have a `diagnosis`. The runs stay
in --out, so a second call repeats only the fusion.
"""

import argparse
import random
import shutil
import subprocess
import sys
from collections import Counter
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from opticdisc.orchestrator.screening.actions import ACTIONS, REFER
from opticdisc.orchestrator.screening.assessment import assess_patient
from opticdisc.orchestrator.screening.flags import flag_eye
from opticdisc.orchestrator.screening.registration import ImageRegistrar
from opticdisc.orchestrator.screening.signs import Cause
from opticdisc.shared.results import EyeMeasurement
from opticdisc.shared.store import policies
from opticdisc.shared.store.database import get_run_store_url, open_store
from opticdisc.shared.store.patients import iter_patient_id_pages
from opticdisc.shared.store.result_reader import get_patient_histories
from tests.helpers.clinic import read_csv_rows

SETS = ("eyepacs", "grape", "drishti-gs", "refuge", "rim-one-dl", "acrima")
_PATTERN = r"(?P<patient>\d+)_(?P<eye>[a-zA-Z]+)_(?P<date>[\d-]+)_"
_FIRST_VISIT = date(2015, 1, 1)


def run_dataset(dataset_directory, output_directory, split, policy):
    """Run `opticdisc run` on `split`, and return its labels by input file name."""
    labels = {}
    (output_directory / "in").mkdir(parents=True, exist_ok=True)
    paths = {path.stem: path for path in (dataset_directory / "images").iterdir()}
    for label in read_csv_rows(dataset_directory / "labels.csv"):
        if label["split"] == split:
            name = paths[label["id"]].name
            if label.get("patient"):
                visit_date = _FIRST_VISIT + timedelta(
                    days=round(365 * float(label.get("years") or 0))
                )
                name = f"{label['patient']}_{label['eye']}_{visit_date}_{name}"
            if not (output_directory / "in" / name).exists():
                shutil.copy2(paths[label["id"]], output_directory / "in" / name)
            labels[name] = label
    command = [
        sys.executable,
        "-m",
        "opticdisc",
        "run",
        output_directory / "in",
        "--out",
        output_directory / "run",
    ]
    options = ["--policy", policy, "--name-pattern", _PATTERN]
    subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
    return labels


def format_fraction(matches):
    matches = list(matches)
    return f"{sum(matches)} of {len(matches)} ({np.mean(matches):.1%})"


def print_actions(run_directory):
    actions = [row["action"] for row in read_csv_rows(run_directory / "patients.csv")]
    for action in ACTIONS:
        print(f"  {action:10}{format_fraction(actual == action for actual in actions)}")


def print_changes(run_directory, pair_count):
    compared_rows = [row for row in read_csv_rows(run_directory / "eyes.csv") if row["change"]]
    print(f"  {dict(Counter(row['change'] for row in compared_rows))}")
    differences = np.array([float(row["cdr_change"]) for row in compared_rows if row["cdr_change"]])
    with open_store(get_run_store_url(run_directory)) as store:
        limit = policies.get_active_policy(store).flags.change_limit
        print(f"  show a change: {format_fraction(np.abs(differences) > limit)}")
        print(
            f"  would with a later CDR 0.15 larger: {format_fraction(differences + 0.15 > limit)}"
        )
        print(f"  95% and 99% are within {np.quantile(np.abs(differences), [0.95, 0.99]).round(3)}")
        patient_ids = [id_ for page in iter_patient_id_pages(store) for id_ in page]
        with store.read() as connection:
            patients = list(get_patient_histories(connection, patient_ids).values())
        registrar = ImageRegistrar(store, patients)

        def format_aligned_fraction(pairs):
            return format_fraction(bool(registrar.is_same_eye(*pair)) for pair in pairs)

        print_progression(policies.get_active_policy(store), patients, registrar)
        measurements = [row for history in patients for row in history if row.crop_scale]
        measurements.sort(key=lambda row: (_get_eye_key(row), row.sort_date))
        same_eye_pairs = [pair[::-1] for pair in pairwise(measurements) if _is_one_eye(*pair)]
        print(f"  pairs of one eye align: {format_aligned_fraction(same_eye_pairs)}")
        # Few enough for all their keypoints to stay cached.
        generator = random.Random(0)
        sample = generator.sample(measurements, min(len(measurements), 120))
        random_pairs = (generator.sample(sample, 2) for _ in range(pair_count))
        different_eye_pairs = [pair for pair in random_pairs if not _is_one_eye(*pair)]
        print(f"  pairs of two eyes align: {format_aligned_fraction(different_eye_pairs)}")


def print_progression(policy, patients, registrar):
    def is_referred_for_growth(visits):
        signs = assess_patient(policy, visits, registrar.is_same_eye).recommendation.state.signs
        return any(sign.cause == Cause.GROWTH and sign.action == REFER for sign in signs)

    def add_growth(visits):
        return [x._replace(cdr=x.cdr and x.cdr + 0.04 * index) for index, x in enumerate(visits)]

    eyes = [
        sorted((x for x in history if x.eye == eye), key=lambda x: x.sort_date)
        for history in patients
        for eye in "RL"
    ]
    followed_eyes = [visits for visits in eyes if len(visits) > 1]
    print(f"  referred for growth: {format_fraction(map(is_referred_for_growth, followed_eyes))}")
    grown = [add_growth(visits[i : i + 4]) for visits in eyes for i in range(len(visits) - 3)]
    if grown:
        fraction = format_fraction(map(is_referred_for_growth, grown))
        print(f"  would be with 0.04 more at each of four visits: {fraction}")


def _is_one_eye(first, second):
    return _get_eye_key(first) == _get_eye_key(second)


def _get_eye_key(measurement):
    return measurement.patient_id, measurement.eye


def print_diagnoses(run_directory, labels):
    with open_store(get_run_store_url(run_directory)) as store:
        limits = policies.get_active_policy(store).flags
    flags, samples = {"glaucoma": [], "normal": []}, []
    for row in read_csv_rows(run_directory / "results.csv"):
        if (diagnosis := labels[row["file"]]["diagnosis"]) in flags:
            numbers = (
                float(row[key]) if row[key] else None for key in ("cdr", "cdr_low", "cdr_high")
            )
            flags[diagnosis].append(flag_eye(limits, EyeMeasurement(row["status"], *numbers)).flag)
            if row["cdr"] and row["rim_to_disc_min"]:
                samples.append((row["cdr"], row["rim_to_disc_min"], diagnosis == "glaucoma"))
    for diagnosis, eye_flags in flags.items():
        is_above, is_below = (np.equal(eye_flags, flag) for flag in ("above_limit", "below_limit"))
        print(
            f"  {diagnosis:10}above_limit {format_fraction(is_above)}, "
            f"not below_limit {format_fraction(~is_below)}"
        )
    cdr, rim, has_glaucoma = np.array(samples, object).astype(float).T
    combined_scores = cross_val_predict(
        LogisticRegression(), scale(np.c_[cdr, rim]), has_glaucoma, method="decision_function"
    )
    aucs = (roc_auc_score(has_glaucoma, score) for score in (cdr, -rim, combined_scores))
    print("  AUC of the CDR {:.3f}, of the thinnest rim {:.3f}, of both {:.3f}".format(*aucs))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--policy", default="default")
    parser.add_argument("--only", nargs="+", default=SETS)
    parser.add_argument("--pairs", type=int, default=1000, help="random pairs to register")
    options = parser.parse_args()
    for name in options.only:
        output_directory = options.out / f"{name}-{options.split}"
        labels = run_dataset(options.sets / name, output_directory, options.split, options.policy)
        print(f"{name}, {options.split}: {len(labels)} photographs", flush=True)
        if name == "eyepacs":
            print_actions(output_directory / "run")
        elif name == "grape":
            print_changes(output_directory / "run", options.pairs)
        else:
            print_diagnoses(output_directory / "run", labels)


if __name__ == "__main__":
    main()
