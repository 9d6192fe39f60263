"""Writing the tables as CSV."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.spreadsheet import escape_formula


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Replace `path` atomically."""
    partial_path = path.with_name(f"{path.name}.partial")
    with partial_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([escape_formula(row[column]) for column in columns] for row in rows)
    try:
        partial_path.replace(path)
    except PermissionError:
        raise OpticDiscError(
            f"{path.name} cannot be replaced. Close the program that has it open, and run the "
            "command again; no work is lost."
        ) from None
