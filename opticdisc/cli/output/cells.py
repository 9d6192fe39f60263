"""Formatting names, timestamps and tables as text that is safe to print."""

from collections.abc import Sequence
from datetime import datetime

from tabulate import tabulate


def escape_text(text: str) -> str:
    """Escape control characters, so that a name cannot inject terminal escape sequences."""
    return text if text.isprintable() else ascii(text)


def format_timestamp(unix_time_s: float | None) -> str:
    return datetime.fromtimestamp(unix_time_s or 0).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return indented lines with aligned columns. The first row is the header."""
    cells = [[escape_text(cell) for cell in row] for row in rows]
    return [
        f"  {line}"
        for line in tabulate(cells, tablefmt="plain", disable_numparse=True).splitlines()
    ]
