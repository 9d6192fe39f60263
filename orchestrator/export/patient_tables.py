"""patients.csv, visits.csv and eyes.csv, written from the stored summaries."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opticdisc.orchestrator.export.csv_writer import write_table
from opticdisc.orchestrator.export.pseudonyms import Pseudonyms
from opticdisc.orchestrator.screening.summaries import (
    CHANGE_COLUMNS,
    EYE_COLUMNS,
    PATIENT_COLUMNS,
    VISIT_COLUMNS,
)
from opticdisc.shared.store import summaries
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.export_index import DiskSorter
from opticdisc.shared.store.result_reader import FileResult

_FILE_COLUMNS = ("file", "overlay", "study_uid", "folder")
COLUMNS_BY_TABLE = {
    "eyes.csv": (*EYE_COLUMNS, *_FILE_COLUMNS, *CHANGE_COLUMNS),
    "visits.csv": VISIT_COLUMNS,
    "patients.csv": PATIENT_COLUMNS,
}


@dataclass(kw_only=True)
class TableStatistics:
    flags: Counter[str] = field(default_factory=Counter)
    actions: Counter[str] = field(default_factory=Counter)
    # The first rows of patients.csv.
    most_urgent: list[dict[str, Any]] = field(default_factory=list)


class PatientTables:
    """Collects the columns that eyes.csv repeats from results.csv, and then writes the tables."""

    def __init__(self, store: Store, output_directory: Path, pseudonyms: Pseudonyms | None) -> None:
        self._store, self._directory, self._pseudonyms = store, output_directory, pseudonyms
        self._file_cells: DiskSorter[dict[str, Any]] = DiskSorter()

    def add_file(self, file: FileResult, row: dict[str, Any]) -> None:
        if file.result.patient_id and not file.duplicate_of:
            key = _get_file_key(file.result.photograph_id, file.file_id)
            self._file_cells.add({name: row[name] for name in _FILE_COLUMNS}, *key)

    def write_tables(self, max_urgent_rows: int) -> TableStatistics:
        statistics = TableStatistics()
        eyes, visits, patients = (DiskSorter[dict[str, Any]]() for _ in range(3))
        with closing(self._file_cells), closing(eyes), closing(visits), closing(patients):
            for summary in summaries.iter_summaries(self._store):
                row = self._to_row(summary)
                if isinstance(summary, summaries.PatientSummary):
                    statistics.actions[summary.action] += 1
                    patients.add(row, summary.sort_key, summary.visit_id)
                elif isinstance(summary, summaries.VisitSummary):
                    visits.add(row, row["patient_id"], summary.visit_index)
                else:
                    statistics.flags[summary.flag] += 1
                    key = _get_file_key(summary.photograph_id, summary.file_id)
                    row |= self._file_cells.get(*key) or dict.fromkeys(_FILE_COLUMNS)
                    eyes.add(row, row["patient_id"], summary.sort_key)
            sorters = {"eyes.csv": eyes, "visits.csv": visits, "patients.csv": patients}
            for name, rows in sorters.items():
                write_table(self._directory / name, COLUMNS_BY_TABLE[name], rows.iter_sorted())
                if not rows.count:
                    (self._directory / name).unlink()
            statistics.most_urgent = list(patients.iter_sorted(max_urgent_rows))
        return statistics

    def _to_row(self, summary: summaries.Summary) -> dict[str, Any]:
        row = summary._asdict()
        if self._pseudonyms:
            row["patient_id"] = self._pseudonyms.derive_id("patient", row["patient_id"])
            row["reviewed_by"] = self._pseudonyms.derive_id("person", row.get("reviewed_by", ""))
        return row


def _get_file_key(photograph_id: int | None, file_id: int | None) -> tuple[int, int]:
    """A rejected file has no photograph."""
    return (photograph_id, 0) if photograph_id else (0, file_id or 0)
