"""The exceptions whose messages are shown to the user."""

from opticdisc.shared.header import Header

DISK_FULL = "The disk is full. Free some space and run the command again."
OUT_OF_MEMORY = "the machine ran out of memory"


class OpticDiscError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


class StallError(OpticDiscError):
    """A periodic task is blocked. `status` shows the message, so it names no patient or path."""


class RejectedFileError(OpticDiscError):
    """A rejected file. Its row gives this message as the reason."""

    def __init__(self, message: str, header: Header | None = None) -> None:
        super().__init__(message)
        # Set where the file names its patient, so that the row can be found and erased.
        self.header = header


class UnreadableError(RejectedFileError):
    """A file that is empty, truncated, corrupt or over a limit. Its status is `failed`."""


class TooLargeError(UnreadableError):
    """A file that may be valid, but exceeds a size limit."""


class NotAPhotographError(RejectedFileError):
    """A valid file that contains no colour photograph. Its status is `skipped`."""


def describe_read_error(subject: str, error: OSError) -> str:
    return (
        f"{subject} cannot be read ({error.strerror}: {error.filename}). "
        "Put that right and try again."
    )
