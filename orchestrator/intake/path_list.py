"""The list of paths that --files-from names."""

import codecs
import os
import re
import sys
from pathlib import Path

from opticdisc.shared.errors import OpticDiscError


def read_path_list(list_path: Path) -> list[Path]:
    """Read paths that are separated by line breaks or by NUL. `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(list_path) == "-" else list_path.read_bytes()
    except OSError as error:
        raise OpticDiscError(
            f"--files-from {list_path} cannot be read ({error.strerror}). Check the path."
        ) from None
    # PowerShell writes UTF-16. Any other list has the bytes of the file system's own names.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        text = os.fsdecode(data.removeprefix(codecs.BOM_UTF8))
    lines = re.split("\0" if "\0" in text else "[\r\n]", text)
    paths = [Path(name) for line in lines if (name := _clean_line(line))]
    if not paths:
        raise OpticDiscError(f"--files-from {list_path} is empty. Write one path on each line.")
    # A lone `/` or `.` exists anywhere, and is what a file of another kind is split into.
    if not any(path.name and os.path.lexists(path) for path in paths):
        raise OpticDiscError(
            f"No path in --files-from {list_path} exists, such as {str(paths[0])[:200]!r}. Write "
            "one path on each line, absolute or relative to the current directory."
        )
    return paths


def _clean_line(line: str) -> str:
    """Remove padding, and the quotes of Windows' "Copy as path", unless they are in the name."""
    return line if os.path.lexists(line) else line.strip().strip('"')
