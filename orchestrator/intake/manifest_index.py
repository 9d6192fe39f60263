"""A manifest's rows, indexed by path and by path suffix."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple


class ManifestRow(NamedTuple):
    # With forward slashes. Neither it nor a cell contains a NUL.
    path: str
    line_number: int
    is_absolute: bool
    cells: list[str]


class ManifestIndex:
    """A sorted list of one string a row, which starts with the reversed path.

    A path suffix is then a prefix, found by bisection. Dictionaries of rows take 390 to 740 bytes a
    row, and a manifest may have a million.
    """

    def __init__(self, rows: Iterable[ManifestRow]) -> None:
        self._records = sorted(
            "\0".join((path[::-1], f"{line_number:09}", "/" * is_absolute, *cells))
            for path, line_number, is_absolute, cells in rows
        )

    def find_by_path(self, path: str) -> ManifestRow | None:
        return next(self._search(f"{path[::-1]}\0"), None)

    def find_by_suffix(self, suffix: str) -> list[ManifestRow]:
        """Return the first row of each absolute path that ends in these components, by line."""
        rows: dict[str, ManifestRow] = {}
        for row in self._search(f"{suffix[::-1]}/"):
            if row.is_absolute:
                rows.setdefault(row.path, row)
        return sorted(rows.values(), key=lambda row: row.line_number)

    def iter_duplicates(self) -> Iterator[tuple[ManifestRow, ManifestRow]]:
        """Yield each pair of successive rows that have the same path."""
        return (pair for pair in pairwise(self._search("")) if pair[0].path == pair[1].path)

    def _search(self, prefix: str) -> Iterator[ManifestRow]:
        for index in range(bisect_left(self._records, prefix), len(self._records)):
            if not self._records[index].startswith(prefix):
                return
            reversed_path, line_number, slash, *cells = self._records[index].split("\0")
            yield ManifestRow(reversed_path[::-1], int(line_number), bool(slash), cells)
