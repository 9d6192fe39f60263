"""What a person records about a patient's referral."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date

OPEN, SENT, CLOSED = REFERRAL_STATUSES = ("open", "sent", "closed")
# A grader found nothing to act on. It is an event, and not a status of a referral.
CLEARED = "cleared"
EVENT_STATUSES = (*REFERRAL_STATUSES, CLEARED)
GLAUCOMA, SUSPECT, NORMAL, NOT_ATTENDED, CANCELLED = OUTCOMES = (
    "glaucoma",
    "suspect",
    "normal",
    "not_attended",
    "cancelled",
)
GRADER_REASONS = ("haemorrhage", "notch", "other")
# The reason of an event by which a merge of two patients keeps a referral.
MERGE = "merge"


@dataclass(frozen=True, kw_only=True)
class ReferralEvent:
    # One of EVENT_STATUSES.
    status: str
    recorded_on: date
    author: str = ""
    outcome: str = ""
    reason: str = ""
    note: str = ""
    # Recorded for a backlog of many patients at once, so it replaces no PACS report unasked.
    is_bulk: bool = False
    # The eye and the CDR of each photograph that the patient had then, by photograph id. The
    # event settles nothing else, so it cannot hide a photograph that arrives later.
    photographs: Mapping[int, tuple[str, float | None]] = field(default_factory=dict)
