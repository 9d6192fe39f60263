"""Which results a PACS gets numbers for, and when a report that it holds is replaced."""

from opticdisc.shared.domain.statuses import MEASURED
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store.outbox import ReportChange


def is_reportable(result: PhotographResult) -> bool:
    """Whether the result, by the cascade or a person, has a CDR to report."""
    return result.status == MEASURED and result.cdr is not None


def is_outdated(change: ReportChange, issued: PhotographResult, current: PhotographResult) -> bool:
    """Whether a report made now would differ. A policy that gives the same result changes none."""
    if change.is_metadata_changed or _has_visit_changed_action(change):
        return True
    if change.has_new_event and _has_final_new_action(change):
        return True
    # A person's decision outlasts a new policy, but the action that follows from it may not.
    if change.is_policy_changed and change.is_action_changed:
        return True
    if issued.decision_id == current.decision_id:
        return False
    names = ("method", "cdr", "cdr_low", "cdr_high") if current.status == MEASURED else ()
    # A person's decision always counts, since a contour can move while the CDR stays.
    return bool(change.is_action_changed or issued.person or current.person) or any(
        getattr(issued, name) != getattr(current, name) for name in ("status", *names)
    )


def is_urgent(change: ReportChange, issued: PhotographResult, current: PhotographResult) -> bool:
    """Whether an outdated report is replaced at once. `fuse` and `reprocess` need `--resend`."""
    is_withdrawn = is_reportable(issued) and not is_reportable(current)
    is_relocated = (
        change.has_manual_disc_location
        and not is_reportable(issued)
        and issued.evidence_id != current.evidence_id
    )
    return bool(
        is_withdrawn
        or is_relocated
        or any(result.person or result.evidence_id is None for result in (issued, current))
        or issued.supplied_cup_id != current.supplied_cup_id
        or change.is_metadata_changed
        or (change.has_new_individual_event and _has_final_new_action(change))
        or _has_visit_changed_action(change)
    )


def _has_visit_changed_action(change: ReportChange) -> bool:
    """The new report is later than the other photograph's decision, so it is replaced once."""
    return change.is_visit_changed and _has_final_new_action(change)


def _has_final_new_action(change: ReportChange) -> bool:
    """Whether the action has changed, and will not change again once pending work is done."""
    return change.is_action_changed and not change.is_visit_pending
