"""Revisions advance with every change, and derived rows are never replaced by older ones."""

from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
import sqlalchemy as sa

from opticdisc import migrations
from opticdisc.orchestrator.rerun import fuse
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.store import erasure, patients, policies, result_reader, schema, summaries
from opticdisc.shared.store.database import Store, open_store
from opticdisc.shared.store.summaries import PatientSummary, SummaryFilter, SummaryQuery
from tests.helpers import factories


@pytest.fixture
def refreshed(store):
    """Photographs 1 and 2 are of patient P0, and 3 and 4 of P1."""
    policies.activate_policy(store, parse_policy(factories.make_policy_toml(), "first"))
    for seed in range(4):
        metadata = {"patient_id": f"P{seed // 2}", "eye": "RL"[seed % 2]}
        factories.add_photographs(
            store, 1, first_seed=seed, acquisition_date=date(2025, 1, 1), **metadata
        )
    SummaryRefresher(store).refresh_summaries()
    return store


def get_stale_revisions(store):
    with store.read() as connection:
        return summaries.get_stale_revisions(connection, 100)


def list_patient_summaries(store):
    return sorted(SummaryQuery(store, PatientSummary, SummaryFilter()).iter_rows())


def list_photograph_revisions(store):
    return [file.result.revision for file in result_reader.iter_file_results(store)]


def test_a_decision_advances_only_its_photograph_and_patient(refreshed):
    before = list_photograph_revisions(refreshed)

    factories.mark_ungradable(refreshed, 3)

    after = list_photograph_revisions(refreshed)
    assert [new > old for old, new in zip(before, after, strict=True)] == [0, 0, 1, 0]
    assert list(get_stale_revisions(refreshed)) == ["P1"]


def test_fusion_advances_a_photograph_only_if_its_result_changes(refreshed):
    before = list_photograph_revisions(refreshed)

    fuse.apply_policy(refreshed, parse_policy(factories.make_policy_toml(), "renamed"))
    assert list_photograph_revisions(refreshed) == before

    fuse.apply_policy(refreshed, parse_policy(factories.make_policy_toml(max_risk=0), "strict"))
    assert min(list_photograph_revisions(refreshed)) > max(before)


def test_a_rolled_back_transaction_advances_nothing(refreshed):
    def invalidate_and_fail():
        with refreshed.write() as connection:
            patients.invalidate_patients(connection, ["P0"])
            raise KeyError

    with pytest.raises(KeyError):
        invalidate_and_fail()
    with refreshed.write():
        pass

    assert get_stale_revisions(refreshed) == {}


def test_a_slow_refresher_does_not_overwrite_a_newer_summary(refreshed):
    old_rows = list_patient_summaries(refreshed)
    factories.mark_ungradable(refreshed, 1)
    old_revisions = get_stale_revisions(refreshed)
    factories.mark_ungradable(refreshed, 2)
    SummaryRefresher(refreshed).refresh_summaries()

    summaries.save_summaries(refreshed, old_revisions, old_rows)

    assert old_rows[0].action != "retake"
    assert list_patient_summaries(refreshed)[0].action == "retake"


def test_a_change_during_a_refresh_leaves_the_patient_stale(refreshed):
    factories.mark_ungradable(refreshed, 1)
    old_revisions = get_stale_revisions(refreshed)
    factories.mark_ungradable(refreshed, 2)

    summaries.save_summaries(refreshed, old_revisions, list_patient_summaries(refreshed))

    assert list(get_stale_revisions(refreshed)) == ["P0"]


def test_a_summary_computed_before_an_erasure_is_rejected(refreshed):
    old_rows = list_patient_summaries(refreshed)
    factories.mark_ungradable(refreshed, 1)
    old_revisions = get_stale_revisions(refreshed)
    erasure.erase_patient_data(refreshed, erasure.ErasureSelection(photograph_ids=[2]))

    summaries.save_summaries(refreshed, old_revisions, old_rows)

    assert [row.patient_id for row in list_patient_summaries(refreshed)] == ["P1"]
    assert list(get_stale_revisions(refreshed)) == ["P0"]


def test_writers_that_name_patients_in_opposite_orders_do_not_deadlock(refreshed):
    def invalidate_repeatedly(patient_ids):
        for _ in range(25):
            with refreshed.write() as connection:
                for patient_id in patient_ids:
                    patients.invalidate_patients(connection, [patient_id])

    with ThreadPoolExecutor() as pool:
        list(pool.map(invalidate_repeatedly, [("P0", "P1"), ("P1", "P0")]))

    assert get_stale_revisions(refreshed).keys() == {"P0", "P1"}


def test_an_upgrade_keeps_gradings_and_knows_which_reports_are_current(database_url):
    statements = [
        "INSERT INTO patients (id, issued_id) VALUES ('P', 'P')",
        "INSERT INTO photographs (identity, arrived_at, patient_id) VALUES ('a', 0, 'P')",
        "INSERT INTO decisions (photograph_id, created_at, status, person) "
        "VALUES (1, 0, 'review', NULL), (1, 0, 'measured', 'A'), (1, 0, 'measured', 'B')",
        "INSERT INTO gradings VALUES (2, 'accepted', 'x', false), (3, 'outlined', 'y', true)",
        "INSERT INTO outcomes (photograph_id, decision_id, status) VALUES (1, 3, 'measured')",
        "INSERT INTO reports "
        "(photograph_id, number, decision_id, created_at, uid_seed, patient_id, patient_name, eye) "
        "VALUES (1, 1, 2, 0, '', 'P', '', ''), (1, 2, 3, 0, '', 'P', '', '')",
    ]
    with Store(database_url, binary=False) as store, store.write() as connection:
        migrations.upgrade(connection, "0009")
        for statement in statements:
            connection.execute(sa.text(statement))

    with open_store(database_url, upgrade=True) as store, store.read() as connection:
        history = result_reader.list_history(connection, 1)
        reports = sa.select(schema.reports.c.revision).order_by(schema.reports.c.number)
        assert [x == history[-1].revision for x in connection.scalars(reports)] == [False, True]
        assert list(get_stale_revisions(store)) == ["P"]
    assert [(x.grading_action, x.request_hash, x.is_sampled) for x in history] == [
        ("", "", False),
        ("accepted", "x", False),
        ("outlined", "y", True),
    ]
