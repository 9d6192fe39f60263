"""The cells of an Excel workbook, as text."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import openpyxl

from opticdisc.shared.errors import OpticDiscError

# It warns of each feature that it would drop on saving, and nothing is saved here.
warnings.filterwarnings("ignore", module="openpyxl")

MAX_UNPACKED_BYTES = 512 * 2**20
# Excel keeps 15 digits of a number, and turns the rest into zeros.
_MIN_ROUNDED_NUMBER = 10**15
# From 1927 on, with or without a time of day.
_SERIAL_DATE = re.compile(r"[1-9]\d{4}(\.\d+)?")


class Workbook:
    """Reads row by row, so that a long sheet is never in memory as a whole."""

    def __init__(self, path: Path) -> None:
        self._file_name = path.name
        # Given a path, openpyxl would reject the file by its extension.
        self._file = path.open("rb")
        with self._translate_errors():
            unpacked_bytes = sum(part.file_size for part in zipfile.ZipFile(self._file).infolist())
            if unpacked_bytes > MAX_UNPACKED_BYTES:
                raise OpticDiscError(
                    f"{self._file_name} unpacks to over {MAX_UNPACKED_BYTES // 2**20} MB; split it"
                )
            self._workbook = openpyxl.load_workbook(
                self._file, read_only=True, data_only=True, keep_links=False
            )
        self.sheet_names = [
            sheet.title for sheet in self._workbook.worksheets if sheet.sheet_state == "visible"
        ]

    def iter_records(self, sheet_name: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and the cells of each row that has any text."""
        with self._translate_errors():
            # Some programs write wrong dimensions, and rows beyond them would be lost.
            self._workbook[sheet_name].reset_dimensions()
            for row_number, row in enumerate(self._workbook[sheet_name].iter_rows(), start=1):
                if any(cells := [_format_cell(cell) for cell in row]):
                    yield row_number, cells

    def convert_serial_date(self, text: str) -> str:
        """Excel stores a date as a serial day number, which shows if the cell has no format."""
        if not _SERIAL_DATE.fullmatch(text):
            return text
        return f"{self._workbook.epoch + timedelta(days=float(text)):%Y-%m-%d}"

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The zip, the XML and openpyxl each have their own types.
            self.close()
            if isinstance(error, OpticDiscError | MemoryError):
                raise
            raise OpticDiscError(
                f"{self._file_name} is damaged, has a password or is not an .xlsx workbook; "
                "save it as 'Excel Workbook' or 'CSV UTF-8'"
            ) from error


def _format_cell(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, date):
        return f"{value:%Y-%m-%d}"
    if type(value) in (int, float) and abs(value) >= _MIN_ROUNDED_NUMBER:
        return f"{value:E}"
    if type(value) in (int, float) and value == int(value):
        # A format of zeros shows an id with its leading zeros.
        digit_count = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(value)).zfill(digit_count)
    return str(value).replace("\n", " ").strip()
