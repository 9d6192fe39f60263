"""Tables as people and spreadsheets save them: CSV files, and Excel workbooks."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from opticdisc.shared.errors import OpticDiscError

MAX_TABLE_BYTES = 256 * 2**20
_DELIMITERS = ",;\t|"
# A title and a few notes may precede the header.
_HEADER_SEARCH_ROWS = 50
_HEADER_SEARCH_CHARACTERS = 2**16
_SENTINEL = "\N{END OF TEXT}"
_UNCLOSED_QUOTE = "a quotation mark is not closed on its line; close or remove it"


@dataclass(frozen=True, slots=True)
class Row:
    file_name: str
    line_number: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        """Return the cell without surrounding space; empty if the table lacks the column."""
        return self.cells.get(column, "")

    def make_error(self, cause: str) -> OpticDiscError:
        return OpticDiscError(f"{self.file_name}, line {self.line_number}: {cause}")

    def parse_number(self, column: str) -> float | None:
        """Read a number with a decimal point or comma; None for an empty cell."""
        text = self[column].replace("\N{MINUS SIGN}", "-")
        if not text:
            return None
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
            raise self.make_error(
                f"{column} is {text!r}, where the comma may mark decimals or thousands; "
                "write it with a decimal point and no other mark"
            )
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.make_error(f"{column} is {text!r}; write a plain number or leave it empty")
        return value


class _HeaderRow(NamedTuple):
    line_number: int
    headings: list[str]
    # The number of requested columns that it names.
    match_count: int


# The number of a record's first line, and its cells.
type _Record = tuple[int, list[str]]


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> list[Row]:
    """Return all of `iter_table` at once."""
    return list(iter_table(path, required, optional, aliases))


def iter_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    date_column: str = "",
    on_ignored_heading: Callable[[str], None] = lambda heading: None,
) -> Iterator[Row]:
    """Yield the rows below the first line that names every required column.

    Headings match whatever their case, spaces and punctuation. `aliases` maps further headings
    to columns. Other columns, empty rows and repeats of the header are skipped. A workbook's
    dates come as 2024-03-31, and so do the serial dates in its `date_column`.
    """
    columns = {**(aliases or {}), **{column: column for column in (*required, *optional)}}
    columns = {_normalise_heading(heading): name for heading, name in columns.items()}
    reader = _TableReader(path, required, columns, on_ignored_heading)
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise OpticDiscError(f"{path.name} is over {MAX_TABLE_BYTES // 2**20} MB; split it")
        with path.open("rb") as file:
            is_workbook = file.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
        yield from reader.read_workbook(date_column) if is_workbook else reader.read_csv()
    except OSError as error:
        raise OpticDiscError(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise OpticDiscError(f"{path.name} is not UTF-8 text; save it as 'CSV UTF-8'") from error


def _normalise_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


@dataclass(frozen=True)
class _TableReader:
    path: Path
    required: Sequence[str]
    # By normalised heading.
    columns: Mapping[str, str]
    on_ignored_heading: Callable[[str], None]

    def read_csv(self) -> Iterator[Row]:
        with self.path.open(encoding="utf-8-sig") as file:
            sample = file.read(_HEADER_SEARCH_CHARACTERS)
            # `csv.Sniffer` is misled by a title, so each delimiter is tried on the header instead.
            samples = {delimiter: _parse_sample(sample, delimiter) for delimiter in _DELIMITERS}
            delimiter, header = self._find_best_headers(samples)[0]
            file.seek(0)
            for row, extra_cells in self._map_cells(header, self._parse_csv(file, delimiter)):
                if any(extra_cells):
                    raise row.make_error(
                        "it has more cells than the header; "
                        f"put quotes around a cell with {delimiter!r}"
                    )
                for column, cell in row.cells.items():
                    if "\n" not in cell:
                        continue
                    # Two stray quotation marks enclose the delimiters of at least one row.
                    if cell.count(delimiter) >= max(len(header.headings) - 1, 1):
                        raise row.make_error(_UNCLOSED_QUOTE)
                    row.cells[column] = cell.replace("\n", " ")
                if any(row.cells.values()):
                    yield row

    def read_workbook(self, date_column: str) -> Iterator[Row]:
        # Imported here, so that `run` does not load openpyxl without a workbook.
        from opticdisc.shared.workbook import Workbook

        with closing(Workbook(self.path)) as workbook:
            sheets = {name: workbook.iter_records(name) for name in workbook.sheet_names}
            (sheet_name, header), *ties = self._find_best_headers(sheets)
            if ties:
                raise OpticDiscError(
                    f"{self.path.name}: the sheets {sheet_name!r} and {ties[0][0]!r} both hold "
                    "such a table; join them, or hide one"
                )
            for row, _ in self._map_cells(header, workbook.iter_records(sheet_name)):
                if date_column in row.cells:
                    row.cells[date_column] = workbook.convert_serial_date(row[date_column])
                if any(row.cells.values()):
                    yield row

    def _find_best_headers(
        self, candidates: Mapping[str, Iterable[_Record]]
    ) -> list[tuple[str, _HeaderRow]]:
        """Return the delimiters or sheets whose header names the most columns, with that header."""
        headers: dict[str, _HeaderRow] = {}
        for key, records in candidates.items():
            for line_number, cells in islice(records, _HEADER_SEARCH_ROWS):
                names = {self.columns.get(_normalise_heading(cell)) for cell in cells} - {None}
                is_better = key not in headers or len(names) > headers[key].match_count
                if names >= set(self.required) and is_better:
                    headers[key] = _HeaderRow(line_number, list(map(str.strip, cells)), len(names))
        if not headers:
            raise OpticDiscError(
                f"{self.path.name} has no header row that names {', '.join(self.required)}; add one"
            )
        max_count = max(header.match_count for header in headers.values())
        return [(key, header) for key, header in headers.items() if header.match_count == max_count]

    def _map_cells(
        self, header: _HeaderRow, records: Iterable[_Record]
    ) -> Iterator[tuple[Row, list[str]]]:
        """Yield each row below `header`, with its cells beyond the last heading."""
        file_name, headings = self.path.name, header.headings
        indices: dict[str, int] = {}
        for index, heading in enumerate(headings):
            column = self.columns.get(_normalise_heading(heading))
            if heading and not column:
                self.on_ignored_heading(heading)
            if column and indices.setdefault(column, index) != index:
                raise Row(file_name, header.line_number, {}).make_error(
                    f"the columns {headings[indices[column]]!r} and {heading!r} both give "
                    f"{column}; remove or rename one"
                )
        for line_number, cells in records:
            if line_number > header.line_number and cells != headings:
                values = {name: cells[i] for name, i in indices.items() if i < len(cells)}
                yield Row(file_name, line_number, values), cells[len(headings) :]

    def _parse_csv(self, lines: Iterable[str], delimiter: str) -> Iterator[_Record]:
        """Yield each record that has any text."""
        # An unclosed quotation mark makes the sentinel part of its cell. `strict=True` would
        # detect that too, but it rejects a space after a closing quotation mark.
        reader = csv.reader(chain(lines, [_SENTINEL]), delimiter=delimiter, skipinitialspace=True)
        line_number = 1
        with suppress(csv.Error):
            for record in reader:
                if record == [_SENTINEL]:
                    return
                if record and record[-1].endswith(_SENTINEL):
                    break
                if any(cells := [cell.strip() for cell in record]):
                    yield line_number, cells
                line_number = reader.line_num + 1
        raise Row(self.path.name, line_number, {}).make_error(_UNCLOSED_QUOTE)


def _parse_sample(sample: str, delimiter: str) -> list[_Record]:
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, cells) for cells in islice(reader, _HEADER_SEARCH_ROWS)]
