"""Times `opticdisc tune` on the first photographs of a labelled set, against `run` on the same.

python -m benchmarks.tuning_cost fundus/rim-one-dl --photographs 40 300
"""

import argparse
import csv
import shutil
import tempfile
from pathlib import Path

from benchmarks.commands import COLUMNS, measure_cost_cells, print_row
from benchmarks.meter import OPTICDISC
from tests.helpers.clinic import read_csv_rows


def copy_subset(dataset_directory, count, subset_directory):
    labels = [
        row for row in read_csv_rows(dataset_directory / "labels.csv") if row["split"] == "train"
    ][:count]
    ids = {row["id"] for row in labels}
    for path in dataset_directory.glob("*/*"):
        if path.stem in ids:
            (subset_directory / path.parent.name).mkdir(exist_ok=True)
            shutil.copy(path, subset_directory / path.parent.name)
    with (subset_directory / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, labels[0])
        writer.writeheader()
        writer.writerows(labels)
    return len(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("set", type=Path)
    parser.add_argument("--photographs", type=int, nargs="+", default=[40, 300], metavar="N")
    options = parser.parse_args()
    print_row("", COLUMNS)
    for requested_count in options.photographs:
        with tempfile.TemporaryDirectory() as directory:
            subset_directory = Path(directory)
            count = copy_subset(options.set, requested_count, subset_directory)
            tune_arguments = ("tune", subset_directory, "--out", subset_directory / "tuned.toml")
            for command in (
                tune_arguments,
                ("run", subset_directory / "images", "--out", subset_directory / "run"),
            ):
                cells = measure_cost_cells(*OPTICDISC, *command, "--jobs", "1")
                print_row(f"{command[0]}, {count} photographs", cells)


if __name__ == "__main__":
    main()
