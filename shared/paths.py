"""Path predicates that distinguish a missing path from an inaccessible one.

`Path.exists`, `is_file` and `is_dir` return False after any `OSError`, so an unreadable model or
policy would silently be replaced by the default. These raise unless the path is really missing.
"""

import errno
import os
import stat
from pathlib import Path

_MISSING_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def path_exists(path: Path) -> bool:
    return _get_mode(path) != 0


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_get_mode(path))


def is_directory(path: Path) -> bool:
    return stat.S_ISDIR(_get_mode(path))


def check_readable(path: Path) -> None:
    """Raise `PermissionError` if `path` exists and this process cannot read it."""
    # Closing a descriptor would release this process's SQLite locks on the file, so open none.
    if path_exists(path) and not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def list_directory(path: Path) -> list[Path]:
    """Return the entries, or none if `path` is missing. `Path.glob` hides every `OSError`."""
    return list(path.iterdir()) if is_directory(path) else []


def _get_mode(path: Path) -> int:
    """Return `st_mode`, or 0 if `path` does not exist."""
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno in _MISSING_ERRNOS:
            return 0
        raise
    except ValueError:  # The path contains a NUL character.
        return 0
