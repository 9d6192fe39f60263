"""`opticdisc referral`, and what it changes in the tables, the sheet and the PACS report."""

from datetime import date

import pytest

from opticdisc.orchestrator.pacs import scheduling
from opticdisc.orchestrator.review import referrals
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import outbox, patients, policies, schema
from tests.helpers import factories
from tests.helpers.clinic import read_csv_rows
from tests.helpers.dicom_peers import add_decision, add_dicom_photograph
from tests.helpers.factories import run_cli_on_store
from tests.helpers.review import add_case

NOTE = "=Seen by Dr Okafor"


def add_visit(store, seed, patient_id, cdr, year=2024):
    metadata = {"patient_id": patient_id, "eye": "R", "acquisition_date": date(year, 1, 1)}
    return add_case(store, seed, "measured", cdr=cdr, **metadata)


def export_patients(store, directory, *options):
    run_cli_on_store(store, "export", "--out", directory, "--jobs", 1, *options)
    return {row["patient_id"]: row for row in read_csv_rows(directory / "patients.csv")}


def test_a_referral_is_recorded_exported_anonymised_and_erased(store, tmp_path):
    add_visit(store, 0, "P-0042", 0.8)
    output_directory, sheet = tmp_path / "out", tmp_path / "sheet.html"
    assert export_patients(store, output_directory)["P-0042"]["referral"] == "open"

    run_cli_on_store(store, "referral", "P-0042", "--status", "Sent", "--note", NOTE)
    add_visit(store, 2, "P-0042", 0.81, year=2025)

    row = export_patients(store, output_directory)["P-0042"]
    assert (row["action"], row["referral"]) == ("under_care", "sent")
    assert (
        date.fromisoformat(row["next_due"]) - date.fromisoformat(row["referral_date"])
    ).days == 90
    visits = read_csv_rows(output_directory / "visits.csv")
    assert [(x["date"], x["action"]) for x in visits] == [
        ("2024-01-01", "refer"),
        ("2025-01-01", "under_care"),
    ]
    assert NOTE in run_cli_on_store(store, "referral", "P-0042")
    run_cli_on_store(store, "sheet", "P-0042", "--out", sheet)
    assert NOTE in sheet.read_text("utf-8")

    run_cli_on_store(store, "sheet", "P-0042", "--out", sheet, "--anonymous")
    export_patients(store, tmp_path / "study", "--anonymous")
    for path in (sheet, *(tmp_path / "study").glob("*.*")):
        assert b"Okafor" not in path.read_bytes()
        assert b"P-0042" not in path.read_bytes()

    run_cli_on_store(store, "forget", "--patient", "P-0042", "--yes")
    for table in (schema.referral_events, schema.referral_photographs, schema.visit_summaries):
        assert factories.count_rows(store, table) == 0


def test_a_backlog_is_closed_up_to_a_day_and_later_photographs_still_count(store, tmp_path):
    cases = [("old", 0.8, 2020), ("again", 0.8, 2020), ("again", 0.8, 2025), ("new", 0.8, 2025)]
    for seed, case in enumerate([*cases, ("borderline", 0.6, 2020)]):
        add_visit(store, 2 * seed, *case)
    options = ("--before", "2024-01-01", "--yes")

    assert "2 patients" in run_cli_on_store(store, "referral", "--status", "closed", *options)
    assert "1 patient " in run_cli_on_store(store, "referral", "--status", "cleared", *options)

    assert {
        id_: row["action"] for id_, row in export_patients(store, tmp_path / "out").items()
    } == {
        "old": "routine",
        "again": "refer",
        "new": "refer",
        "borderline": "routine",
    }


def test_clearing_old_reviews_spares_a_referral_that_waits_for_capacity(sqlite_store):
    add_visit(sqlite_store, 0, "urgent", 0.8)
    add_visit(sqlite_store, 2, "waiting", 0.7)
    policy = policies.get_active_policy(sqlite_store)
    assert "min_margin=" in run_cli_on_store(sqlite_store, "fuse", "--capacity", 1)
    assert policies.get_active_policy(sqlite_store) != policy

    assert referrals.list_backlog(sqlite_store, "cleared", date.max) == []


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["nobody", "--status", "sent"], "No photograph is filed"),
        (["A", "--status", "done"], "one of: open, sent, closed, cleared"),
        (["A", "--status", "sent", "--outcome", "normal"], "status closed"),
        (["A", "--note", "x"], "--status"),
        (["--status", "closed"], "either a patient's id or --before"),
    ],
)
def test_an_invalid_entry_is_rejected(sqlite_store, arguments, expected_text):
    add_visit(sqlite_store, 0, "A", 0.8)

    with pytest.raises(OpticDiscError, match=expected_text):
        run_cli_on_store(sqlite_store, "referral", *arguments)

    assert factories.count_rows(sqlite_store, schema.referral_events) == 0


def test_an_entry_is_rejected_if_a_photograph_arrived_unseen(store):
    add_visit(store, 0, "A", 0.6)
    with store.read() as connection:
        revision = patients.get_revision(connection, "A")
    add_visit(store, 2, "A", 0.8, year=2025)

    with pytest.raises(referrals.PatientChangedError):
        referrals.record_event(store, "A", referrals.build_event("cleared", "Ada"), revision)


def test_a_graders_referral_replaces_the_pacs_report_and_a_backlog_does_not(store):
    def deliver(after_decision_id=None):
        SummaryRefresher(store).refresh_summaries()
        scheduling.plan_deliveries(store, "PACS", 0, after_decision_id)
        actions = []
        for pending in outbox.list_pending_deliveries(store, "PACS", 9):
            report = scheduling.issue_report(store, pending.photograph_id)[-1]
            scheduling.confirm_delivery(store, "PACS", pending.photograph_id, report.number)
            actions.append(report.action)
        return sorted(actions)

    add_dicom_photograph(store, 0, PatientID="A")
    add_decision(store, add_dicom_photograph(store, 1, PatientID="B"), cdr=0.8)
    assert deliver() == ["refer", "routine"]

    run_cli_on_store(store, "referral", "A", "--status", "open", "--reason", "notch")
    run_cli_on_store(store, "referral", "--status", "closed", "--before", "2999-01-01", "--yes")

    assert deliver(after_decision_id=99) == ["refer"]
    assert deliver() == []
    assert scheduling.count_stale_reports(store) == 1
