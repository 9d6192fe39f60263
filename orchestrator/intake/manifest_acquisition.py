"""A manifest's site, camera, photographer, pressure and pixel spacing.

An invalid value is reported and omitted. It does not fail the photograph, whose CDR needs none.
"""

import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from opticdisc.shared.csv_input import Row
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.header import ACQUISITION_FIELDS, PLAUSIBLE_SPACING_MM
from opticdisc.shared.metadata import Metadata, normalise_label

log = logging.getLogger(__name__)

ACQUISITION_COLUMNS = (*ACQUISITION_FIELDS, "pixel_spacing_mm")
# The minimum, the maximum, and the unit that may follow the number.
_NUMBER_FORMATS = {
    "iop_mmhg": (1.0, 90.0, "mmhg"),
    "pixel_spacing_mm": (*PLAUSIBLE_SPACING_MM, "mm"),
}


class AcquisitionReader:
    def __init__(self) -> None:
        self._invalid_lines: dict[str, list[int]] = defaultdict(list)

    def read_cells(self, row: Row) -> list[str]:
        """Return the `ACQUISITION_COLUMNS`, normalised; empty where unknown or invalid."""
        return [self._read_cell(row, column) for column in ACQUISITION_COLUMNS]

    def _read_cell(self, row: Row, column: str) -> str:
        text = row[column] and normalise_label(row[column])
        if not text or column not in _NUMBER_FORMATS:
            return text
        minimum, maximum, unit = _NUMBER_FORMATS[column]
        cells = {column: text.lower().replace("mm hg", "mmhg").removesuffix(unit)}
        with suppress(OpticDiscError):
            number = replace(row, cells=cells).parse_number(column)
            if number is not None and minimum <= number <= maximum:
                return str(number)
        self._invalid_lines[column].append(row.line_number)
        return ""

    def log_invalid_cells(self) -> None:
        for column, lines in self._invalid_lines.items():
            log.warning(
                "Line %d of the manifest%s: %s is no number from %g to %g, and is ignored.",
                lines[0],
                f", and {len(lines) - 1:,} more" if len(lines) > 1 else "",
                column,
                *_NUMBER_FORMATS[column][:2],
            )


def parse_acquisition_cells(cells: list[str]) -> Metadata:
    """Convert the result of `AcquisitionReader.read_cells` to fields of a `Header`."""
    metadata: Metadata = {
        column: float(text) if column in _NUMBER_FORMATS else text
        for column, text in zip(ACQUISITION_COLUMNS, cells, strict=True)
        if text
    }
    if spacing_mm := metadata.pop("pixel_spacing_mm", None):
        metadata |= {"spacing_x_mm": spacing_mm, "spacing_y_mm": spacing_mm}
    return metadata
