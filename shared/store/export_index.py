"""An export's own SQLite databases: the index of its images, and a sorter on disk."""

import pickle
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opticdisc.shared.errors import DISK_FULL, OpticDiscError

_SETUP_SQL = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA secure_delete = ON; BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS edition (name TEXT);
CREATE TABLE IF NOT EXISTS entries (
    file_id INTEGER PRIMARY KEY, path TEXT, name TEXT, folded_name TEXT UNIQUE, appearance TEXT
);
COMMIT;
"""


@dataclass(frozen=True, kw_only=True)
class ExportEntry:
    path: str
    name: str
    # None while the images are being written.
    render_hash: str | None = None

    @property
    def mask(self) -> str:
        return f"masks/{self.name}.png"

    @property
    def overlay(self) -> str:
        return f"overlays/{self.name}.jpg"


class ExportIndexFile:
    """Entries are keyed by file id. While it is open, no other export can use the directory."""

    def __init__(self, path: Path) -> None:
        try:
            self._db = sqlite3.connect(path, timeout=0)
            self._db.row_factory = sqlite3.Row
            self._db.executescript(_SETUP_SQL)
            # In this locking mode the journal stays on disk, and would keep removed names.
            self._db.execute("PRAGMA journal_size_limit = 0")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OpticDiscError(DISK_FULL) from None
            advice = (
                "Another export is writing there; wait for it."
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY
                else f"Check the folder's permissions, or delete {path.name} in it."
            )
            raise OpticDiscError(f"Cannot write to {path.parent} ({error}). {advice}") from None

    def get_export_key(self) -> str | None:
        row = self._db.execute("SELECT name FROM edition").fetchone()
        return row["name"] if row else None

    def set_export_key(self, export_key: str) -> None:
        self._db.execute("DELETE FROM edition")
        self._db.execute("INSERT INTO edition VALUES (?)", (export_key,))
        self.commit()

    def get_entries(self, after_id: int, last_id: int, limit: int = -1) -> dict[int, ExportEntry]:
        cursor = self._db.execute(
            "SELECT * FROM entries WHERE file_id > ? AND file_id <= ? LIMIT ?",
            (after_id, last_id, limit),
        )
        return {
            row["file_id"]: ExportEntry(
                path=row["path"], name=row["name"], render_hash=row["appearance"]
            )
            for row in cursor
        }

    def insert_if_free(self, file_id: int, path: str, name: str, folded_name: str) -> bool:
        """Return False, and add nothing, if another entry has this `folded_name`."""
        row = (file_id, path, name, folded_name)
        return (
            self._db.execute("INSERT OR IGNORE INTO entries VALUES (?,?,?,?,NULL)", row).rowcount
            > 0
        )

    def set_render_hashes(self, render_hashes: dict[int, str | None]) -> None:
        self._db.executemany(
            "UPDATE entries SET appearance = ? WHERE file_id = ?",
            [(appearance, file_id) for file_id, appearance in render_hashes.items()],
        )
        self.commit()

    def delete(self, file_id: int) -> None:
        self._db.execute("DELETE FROM entries WHERE file_id = ?", (file_id,))

    def commit(self) -> None:
        self._db.commit()

    def close(self) -> None:
        self._db.close()


class DiskSorter[T]:
    """Holds items in a temporary SQLite database of this process alone. `close` deletes it."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE items (major, minor, item)")
        self._db.execute("CREATE INDEX keys ON items (major, minor)")
        self.count = 0

    def add(self, item: T, major_key: str | float, minor_key: str | float) -> None:
        self._db.execute(
            "INSERT INTO items VALUES (?,?,?)", (major_key, minor_key, pickle.dumps(item))
        )
        self.count += 1

    def get(self, major_key: str | float, minor_key: str | float) -> T | None:
        query = "SELECT item FROM items WHERE major = ? AND minor = ?"
        row = self._db.execute(query, (major_key, minor_key)).fetchone()
        return pickle.loads(row[0]) if row else None

    def iter_sorted(self, limit: int = -1) -> Iterator[T]:
        """Yield in ascending key order. Items with equal keys come in insertion order."""
        for (item,) in self._db.execute(
            "SELECT item FROM items ORDER BY major, minor, rowid LIMIT ?", (limit,)
        ):
            yield pickle.loads(item)

    def close(self) -> None:
        self._db.close()
