"""The statuses of a photograph or a file."""

# The status of a photograph that has no decision yet.
PENDING = "pending"

MEASURED, REVIEW, UNGRADABLE, SKIPPED, FAILED = STATUSES = (
    "measured",
    "review",
    "ungradable",
    "skipped",
    "failed",
)


# The sort order of lists, most urgent first.
STATUS_ORDER = (REVIEW, UNGRADABLE, FAILED, PENDING, MEASURED, SKIPPED)

# The reason of a photograph that is `pending`.
PENDING_REASON = "it is still being measured"
