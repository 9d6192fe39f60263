"""Issuing reports, and queueing those that a DICOM destination lacks.

Code that changes a decision need not call this module. It compares each photograph's revision with
that of the destination's report, so every change reaches the PACS.
"""

from collections.abc import Iterator, Sequence

from opticdisc.orchestrator.screening.history import get_visit_action
from opticdisc.orchestrator.screening.reports import is_outdated, is_urgent
from opticdisc.shared.store import outbox, result_reader
from opticdisc.shared.store.database import Store, get_database_time
from opticdisc.shared.store.outbox import IssuedReport, ReportChange


def issue_report(store: Store, photograph_id: int) -> list[IssuedReport]:
    """Return the photograph's reports, oldest first, adding one if the last is outdated.

    The list is empty if the photograph has been erased, awaits a decision, or gets no report.
    """
    with store.read() as connection:
        issued = outbox.list_reports(connection, photograph_id)
        changes = outbox.get_report_change(connection, photograph_id, len(issued))
        # Read before the action, so that a decision which the action misses counts as later.
        now_s = get_database_time(connection)
    if issued and not _get_outdated_reports(store, changes):
        return issued
    action, reason = get_visit_action(store, photograph_id)
    values = {"created_at": now_s, "action": action, "action_reason": reason}
    return outbox.add_report(store, photograph_id, number=len(issued) + 1, **values)


def plan_deliveries(
    store: Store,
    destination: str,
    review_wait_s: float,
    after_decision_id: int | None = None,
    *,
    since: float = 0,
) -> None:
    """Queue the reports that `destination` lacks. Without `after_decision_id`, check all."""
    outbox.enqueue_unsent(store, destination, review_wait_s, after_decision_id, since)
    _enqueue_urgent_reports(store, destination, after_decision_id=after_decision_id)


def confirm_delivery(store: Store, destination: str, photograph_id: int, number: int) -> None:
    outbox.confirm_delivery(store, destination, photograph_id, number)
    # The decision may have changed while its report was in transit.
    _enqueue_urgent_reports(store, destination, photograph_id=photograph_id)


def count_stale_reports(store: Store) -> int:
    """Count the photographs whose report in some PACS is outdated and waits for --resend."""
    pages = (page for _, page in _iter_outdated_reports(store))
    return len({id_ for page in pages for id_, urgent in page.items() if not urgent})


def resend_stale_reports(store: Store) -> int:
    """Queue every outdated report, and return the number that were waiting for --resend."""
    stale_ids: set[int] = set()
    for destination, page in _iter_outdated_reports(store):
        outbox.mark_due(store, destination, page)
        stale_ids.update(id_ for id_, urgent in page.items() if not urgent)
    return len(stale_ids)


def _enqueue_urgent_reports(store: Store, destination: str, **scope: int | None) -> None:
    for changes in outbox.iter_report_changes(store, destination, **scope):
        outdated = _get_outdated_reports(store, changes)
        outbox.mark_due(store, destination, [id_ for id_, urgent in outdated.items() if urgent])


def _iter_outdated_reports(store: Store) -> Iterator[tuple[str, dict[int, bool]]]:
    for destination in (row.destination for row in outbox.count_deliveries(store)):
        for changes in outbox.iter_report_changes(store, destination):
            yield destination, _get_outdated_reports(store, changes)


def _get_outdated_reports(store: Store, changes: Sequence[ReportChange]) -> dict[int, bool]:
    """Return whether each outdated report is urgent, by its photograph's id."""
    ids = {id_ for x in changes for id_ in (x.issued_decision_id, x.current_decision_id)}
    with store.read() as connection:
        decisions = result_reader.get_decisions(connection, ids)
    cases = (
        (change, decisions[change.issued_decision_id], decisions[change.current_decision_id])
        for change in changes
        if {change.issued_decision_id, change.current_decision_id} <= decisions.keys()
    )
    return {case[0].photograph_id: is_urgent(*case) for case in cases if is_outdated(*case)}
