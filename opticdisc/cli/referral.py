"""`opticdisc referral`: recording and showing a referral's progress."""

import getpass
from datetime import date, datetime
from typing import Annotated

import typer

from opticdisc.cli.options.stores import DATE_OPTION_SETTINGS, RunDirectory, open_selected_store
from opticdisc.cli.output.plurals import format_count
from opticdisc.cli.output.records import print_table
from opticdisc.orchestrator.review import referrals
from opticdisc.orchestrator.screening.history import PatientHistory, load_patient_history
from opticdisc.shared.domain.referrals import OPEN, ReferralEvent
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import audit_log, policies
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Store

_STATUS_HELP = "open: a grader refers. sent, closed: its progress. cleared: a grader finds nothing."
_OUTCOME_HELP = "With closed: glaucoma, suspect, normal, 'not attended' or cancelled."
_REASON_HELP = "With open or cleared: haemorrhage, notch or other."
_BEFORE_HELP = "Instead of PATIENT: all referrals (or, with cleared, reviews) from before this day."


def referral(
    patient: Annotated[
        str | None, typer.Argument(metavar="[PATIENT]", help="The id in patients.csv.")
    ] = None,
    status: Annotated[str, typer.Option(metavar="WORD", help=_STATUS_HELP)] = "",
    outcome: Annotated[str, typer.Option(metavar="WORD", help=_OUTCOME_HELP)] = "",
    reason: Annotated[str, typer.Option(metavar="WORD", help=_REASON_HELP)] = "",
    note: Annotated[str, typer.Option(metavar="TEXT", help="Kept with the record.")] = "",
    before: Annotated[
        datetime | None, typer.Option(**DATE_OPTION_SETTINGS, help=_BEFORE_HELP)
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="With --before: do not ask.")] = False,
    run_directory: RunDirectory = None,
) -> None:
    """Record a referral's progress, or refer or clear a patient.

    With no --status, it shows the patient's record. An entry settles only the photographs that are
    there now, so a later one can raise the patient again.

    Example: opticdisc referral 0012345 --status closed --outcome suspect --run results/
    """
    if (patient is None) == (before is None):
        raise OpticDiscError("Give either a patient's id or --before.")
    if not status and (outcome or reason or note or before):
        raise OpticDiscError("Say what to record with --status: open, sent, closed or cleared.")
    event = (
        referrals.build_event(status, getpass.getuser(), outcome, reason, note) if status else None
    )
    with open_selected_store(run_directory) as store:
        if patient is not None:
            if event:
                referrals.record_event(store, patient, event)
            history = load_patient_history(store, policies.get_active_policy(store), patient)
            if not event:
                audit_log.record_command(
                    store, AuditEvent.VIEW, "referral", patient_id=history.patient_id
                )
            _print_record(history)
        elif event and before:
            _record_backlog(store, event, before.date(), is_confirmed=yes)


def _record_backlog(
    store: Store, event: ReferralEvent, before: date, *, is_confirmed: bool
) -> None:
    if event.status == OPEN:
        raise OpticDiscError("--before takes --status sent, closed or cleared.")
    patient_ids = referrals.list_backlog(store, event.status, before)
    count_text = format_count(len(patient_ids), "patient")
    if patient_ids and not is_confirmed:
        question = f"Record {count_text} as {event.status}, for all that was found before {before}?"
        typer.confirm(question, abort=True)
    referrals.record_backlog(store, patient_ids, event, before)
    typer.echo(f"Recorded {count_text} as {event.status}. Later photographs still count.")


def _print_record(history: PatientHistory) -> None:
    recommendation = history.recommendation
    typer.echo(f"Action: {recommendation.action}. {recommendation.reason}")
    typer.echo(f"Referral: {recommendation.state.referral.status or 'none'}")
    if recommendation.next_due:
        typer.echo(f"Next due: {recommendation.next_due}")
    rows = [
        (str(x.recorded_on), x.author, x.status, x.outcome or x.reason, " ".join(x.note.split()))
        for x in history.events
    ]
    print_table(("date", "by", "status", "outcome or reason", "note"), rows)
