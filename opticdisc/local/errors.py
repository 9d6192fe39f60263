"""Converting an exception into a message for the user."""

import errno

from opticdisc.shared.errors import DISK_FULL, OpticDiscError
from opticdisc.shared.store.database import describe_database_error, is_database_error


def describe_error(error: Exception) -> str | None:
    """Return the cause and the remedy, or None if `error` is a bug."""
    if isinstance(error, OpticDiscError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Free some and run the command again."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DISK_FULL
    if isinstance(error, OSError) and error.strerror:
        path_suffix = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{path_suffix}. Put that right and run the command again."
    return describe_database_error(error) if is_database_error(error) else None
