"""`opticdisc fuse` and `opticdisc policy`, on SQLite and PostgreSQL."""

import os
import re
import shlex
import signal
import subprocess
import sys
from datetime import datetime

import pytest
import sqlalchemy as sa

from opticdisc.orchestrator.pacs import scheduling
from opticdisc.orchestrator.rerun import fuse
from opticdisc.shared.broker.steps import FUSION, Step
from opticdisc.shared.decision.policy import load_policy, parse_policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import bulk, job_queue, outbox, policies, schema
from opticdisc.shared.store.database import get_run_store_url, open_store
from tests.helpers import factories
from tests.helpers.deployment import read_results
from tests.helpers.factories import count_rows, make_policy_toml, read_result_rows, run_cli_on_store

FIRST_POLICY = parse_policy(make_policy_toml(), "first")
OTHER_POLICY = parse_policy(make_policy_toml(order=("eht", "net")), "other")


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(fuse, "_PAGE_SIZE", 3)


def populate_store(store):
    policies.register_policy(store, OTHER_POLICY)
    policies.activate_policy(store, FIRST_POLICY)
    factories.add_photographs(store, 8)
    return store


@pytest.fixture
def populated_store(store):
    return populate_store(store)


@pytest.fixture
def populated_sqlite_store(sqlite_url):
    with open_store(sqlite_url) as store:
        yield populate_store(store)


def read_column(store, name):
    return [row[name] for row in read_result_rows(store).values()]


def dump_tables(store):
    with store.read() as connection:
        return [connection.execute(table.select()).all() for table in _DECISION_TABLES]


_DECISION_TABLES = (
    schema.policies,
    schema.policy_choices,
    schema.decisions,
    schema.current_decisions,
)


def assert_outcomes_match_decisions(store):
    decision, outcome = schema.decisions.c, schema.current_decisions.c
    column_names = ("photograph_id", "status", "method")
    with store.read() as connection:
        is_close = sa.func.abs(decision.doubt - outcome.doubt) < 0.0051
        referenced = sa.select(*decision[column_names]).where(
            decision.id == outcome.decision_id, is_close
        )
        assert set(connection.execute(referenced)) == set(
            connection.execute(sa.select(*outcome[column_names]))
        )


def test_bulk_fusion_matches_worker_fusion(populated_store):
    run_cli_on_store(populated_store, "fuse", "--policy", "other")
    bulk_rows = read_result_rows(populated_store)
    assert_outcomes_match_decisions(populated_store)

    with populated_store.write() as connection:
        job_queue.enqueue_jobs(
            connection, [Step(photograph_id=id_, name=FUSION) for id_ in bulk_rows]
        )
    factories.StageRunner(populated_store, factories.Settings()).run_step(FUSION, list(bulk_rows))

    assert count_rows(populated_store, schema.decisions) == 24
    assert read_result_rows(populated_store) == bulk_rows
    assert set(read_column(populated_store, "method")) == {"eht", "net"}


def test_printed_undo_command_restores_all_rows(populated_store):
    before = read_result_rows(populated_store)

    output = run_cli_on_store(populated_store, "fuse", "--threshold", "asm=1")
    assert set(read_column(populated_store, "method")) == {"sc"}
    run_cli_on_store(
        populated_store, *shlex.split(re.search("To take this back: opticdisc (.*)", output)[1])
    )

    assert read_result_rows(populated_store) == before
    assert policies.get_active_policy(populated_store) == FIRST_POLICY
    assert count_rows(populated_store, schema.decisions) == 24


def test_fuse_is_idempotent(populated_store):
    run_cli_on_store(populated_store, "fuse", "--threshold", "asm=0.9", "--threshold", "SC = high")
    after_first_run = dump_tables(populated_store)

    output = run_cli_on_store(
        populated_store, "fuse", "--threshold", "asm=0.9", "--threshold", "SC = high"
    )

    assert dump_tables(populated_store) == after_first_run
    assert "No decision is left" in output


def test_dry_run_writes_nothing_and_matches_real_run(populated_store):
    initial_tables, before = dump_tables(populated_store), read_result_rows(populated_store)

    dry_run_output = run_cli_on_store(populated_store, "fuse", "--threshold", "asm=1", "--dry-run")
    assert dump_tables(populated_store) == initial_tables
    real_output = run_cli_on_store(populated_store, "fuse", "--threshold", "asm=1")

    deltas = {
        id_: row["cdr"] - before[id_]["cdr"]
        for id_, row in read_result_rows(populated_store).items()
    }
    changed_ids = [id_ for id_, row in before.items() if row["method"] == "asm"]
    assert 1 < len(changed_ids) < 8
    assert f"{len(changed_ids)}  asm -> sc" in dry_run_output
    mean = float(re.search(r"by (\S+) on average", dry_run_output)[1])
    assert mean == pytest.approx(sum(deltas.values()) / len(changed_ids), abs=0.001)
    largest_first = sorted(changed_ids, key=lambda id_: -abs(deltas[id_]))
    assert re.findall(r"id:(\d+)", dry_run_output) == list(map(str, largest_first))
    assert dry_run_output.split("\n\n")[1] == real_output.split("\n\n")[1]


def test_new_photographs_use_the_applied_policy(populated_store):
    run_cli_on_store(populated_store, "fuse", "--policy", "other")

    (new_id,) = factories.add_photographs(populated_store, 1, first_seed=100)

    assert read_result_rows(populated_store)[new_id]["policy"] == "other"


def test_grader_decision_survives_concurrent_fuse(populated_store, monkeypatch):
    factories.mark_ungradable(populated_store, 1)
    fetch_page = bulk.get_fusion_inputs

    def fetch_then_grade(store, ids, *args):
        pages = fetch_page(store, ids, *args)
        if any(5 in page.photograph_id for page, _ in pages):
            factories.mark_ungradable(populated_store, 5)
        return pages

    monkeypatch.setattr(bulk, "get_fusion_inputs", fetch_then_grade)
    changes = fuse.apply_policy(populated_store, OTHER_POLICY)

    assert [
        id_ for id_, row in read_result_rows(populated_store).items() if row["reviewed_by"]
    ] == [1, 5]
    assert read_column(populated_store, "policy").count("other") == changes.photograph_count == 6
    assert count_rows(populated_store, schema.decisions) == 8 + 2 + 6


def test_fuse_aborts_when_active_policy_changes(populated_store, monkeypatch):
    fetch_page = bulk.get_fusion_inputs

    def switch_policy_then_fetch(*arguments):
        policies.activate_policy(populated_store, FIRST_POLICY)
        return fetch_page(*arguments)

    monkeypatch.setattr(bulk, "get_fusion_inputs", switch_policy_then_fetch)
    with pytest.raises(OpticDiscError, match="another policy"):
        fuse.apply_policy(populated_store, OTHER_POLICY)

    assert set(read_column(populated_store, "policy")) == {"first"}


_KILL_ON_SECOND_PAGE_SCRIPT = """
import os, signal
from opticdisc import cli
from opticdisc.orchestrator.rerun import fuse
from opticdisc.shared.store import bulk

def replace_then_kill(connection, old, *args, replace=bulk.replace_decisions):
    replaced = replace(connection, old, *args)
    if 4 in old.photograph_id:
        os.kill(os.getpid(), signal.SIGKILL)
    return replaced

fuse._PAGE_SIZE = 3
bulk.replace_decisions = replace_then_kill
cli.main()
"""


def test_killed_run_commits_whole_pages_and_resumes(populated_store):
    process = subprocess.run(
        [sys.executable, "-c", _KILL_ON_SECOND_PAGE_SCRIPT, "fuse", "--policy", "other"],
        env=os.environ | {"OPTICDISC_DATABASE_URL": populated_store.url},
    )
    assert process.returncode == -signal.SIGKILL
    assert read_column(populated_store, "policy") == ["other"] * 3 + ["first"] * 5
    assert_outcomes_match_decisions(populated_store)

    output = run_cli_on_store(populated_store, "fuse", "--policy", "other")

    assert "Decided 5 of 8" in output
    assert read_column(populated_store, "policy") == ["other"] * 8
    assert count_rows(populated_store, schema.decisions) == 16


def test_filters_include_whole_days_and_keep_the_active_policy(store):
    policies.register_policy(store, OTHER_POLICY)
    policies.activate_policy(store, FIRST_POLICY)
    arrivals = [
        ("2024-12-31 23:59", "dicom"),
        ("2025-01-01 00:00", "dicom"),
        ("2025-12-31 23:59", "dicom"),
        ("2025-06-01 12:00", "watch"),
        ("2026-01-01 00:00", "dicom"),
    ]
    for seed, (timestamp, source) in enumerate(arrivals):
        arrived_at = datetime.fromisoformat(timestamp).timestamp()
        factories.add_photographs(store, 1, first_seed=seed, arrived_at=arrived_at, source=source)
    year_options = ("--since", "2025-01-01", "--until", "2025-12-31")

    output = run_cli_on_store(
        store, "fuse", "--policy", "other", *year_options, "--source", "DICOM"
    )

    assert read_column(store, "policy") == ["first", "other", "other", "first", "first"]
    assert policies.get_active_policy(store) == FIRST_POLICY
    assert "--since=2025-01-01 --until=2025-12-31 --source=DICOM" in output
    assert "Would decide 3 of 5" in run_cli_on_store(
        store, "fuse", "--policy", "other", "--source", "/clinic", "--dry-run"
    )


def test_photograph_without_usable_contour_becomes_ungradable(populated_store):
    update = schema.segmentations.update().where(schema.segmentations.c.photograph_id == 2)
    update = update.where(schema.segmentations.c.method.in_(OTHER_POLICY.order))
    with populated_store.write() as connection:
        connection.execute(update.values(disc=None, cup=None))
        job_queue.enqueue_jobs(connection, [Step(photograph_id=2, name=FUSION)])
    factories.StageRunner(populated_store, factories.Settings()).run_step(FUSION, [2])
    before = read_result_rows(populated_store)

    run_cli_on_store(populated_store, "fuse", "--policy", "other")

    row = read_result_rows(populated_store)[2]
    assert (row["status"], row["method"], row["cdr"], row["doubt"]) == (
        "ungradable",
        "",
        None,
        None,
    )
    run_cli_on_store(populated_store, "fuse", "--policy", "first")
    assert read_result_rows(populated_store) == before


def test_changed_results_are_sent_to_pacs_only_with_resend(populated_store):
    with populated_store.write() as connection:
        connection.execute(schema.photographs.update().values(study_uid="1.2.3"))
    scheduling.plan_deliveries(populated_store, "PACS", 0)
    for id_ in read_result_rows(populated_store):
        scheduling.confirm_delivery(
            populated_store, "PACS", id_, scheduling.issue_report(populated_store, id_)[-1].number
        )
    changed_count = read_column(populated_store, "method").count("asm")

    output = run_cli_on_store(populated_store, "fuse", "--threshold", "asm=1")
    scheduling.plan_deliveries(populated_store, "PACS", 0)
    assert f"earlier result of {changed_count} photographs" in output
    assert not outbox.list_pending_deliveries(populated_store, "PACS", 100)

    run_cli_on_store(populated_store, "fuse", "--threshold", "asm=1", "--resend")
    assert len(outbox.list_pending_deliveries(populated_store, "PACS", 100)) == changed_count


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--threshold hough=0.5", "unknown method 'hough'"),
        ("--threshold asm=1.5", "thresholds.asm"),
        ("--threshold asm", "asm=0.9"),
        ("--threshold asm=0.5 --threshold ASM=0.6", "twice"),
        ("--threshold net=0.5", "net is not in the order of first"),
        ("--policy missing.toml", "no policy 'missing.toml'"),
        ("--policy other --source camera", "nothing came from 'camera'"),
        ("--policy other --since 2025-02-01 --until 2025-01-01", "later than"),
        ("--policy other --until 9999-12-31", "year 9999"),
    ],
)
def test_invalid_options_are_rejected_before_any_write(
    populated_sqlite_store, options, expected_message
):
    initial_tables = dump_tables(populated_sqlite_store)

    with pytest.raises(OpticDiscError, match=expected_message):
        run_cli_on_store(populated_sqlite_store, "fuse", *options.split())

    assert dump_tables(populated_sqlite_store) == initial_tables


def test_thresholds_accumulate_and_resolve_to_stored_policy(populated_sqlite_store):
    run_cli_on_store(populated_sqlite_store, "fuse", "--threshold", "asm=0.9")
    run_cli_on_store(populated_sqlite_store, "fuse", "--threshold", "sc=0.8")
    assert policies.get_active_policy(populated_sqlite_store).thresholds == {"asm": 0.9, "sc": 0.8}

    run_cli_on_store(
        populated_sqlite_store, "fuse", "--threshold", "sc=0.5", "--threshold", "asm=0.5"
    )

    assert set(read_column(populated_sqlite_store, "policy")) == {"first"}


def test_deleted_policy_file_is_resolved_by_version(populated_sqlite_store, tmp_path):
    path = tmp_path / "clinic.toml"
    for threshold in (0.2, 0.7):
        path.write_text(make_policy_toml(threshold=threshold))
        run_cli_on_store(populated_sqlite_store, "fuse", "--policy", path)
    path.unlink()

    output_lines = run_cli_on_store(populated_sqlite_store, "policy", "list").splitlines()

    assert re.search(r" 0  .*asm=0\.2, sc=0\.2$", output_lines[-2])
    assert re.search(r" 8  .*asm=0\.7, sc=0\.7 +current$", output_lines[-1])
    assert "asm = 0.2" in run_cli_on_store(
        populated_sqlite_store, "policy", "show", output_lines[-2].split()[0]
    )
    assert "asm = 0.7" in run_cli_on_store(populated_sqlite_store, "policy", "show")
    with pytest.raises(OpticDiscError, match="Several"):
        run_cli_on_store(populated_sqlite_store, "fuse", "--policy", "clinic.toml")


def test_shipped_policy_is_shown_without_store():
    assert parse_policy(run_cli_on_store(None, "policy", "show", "paper"), "paper") == load_policy(
        "paper"
    )


def test_fuse_updates_table_and_masks_in_run_directory(tmp_path):
    with open_store(get_run_store_url(tmp_path)) as store:
        populate_store(store)
    run_cli_on_store(None, "fuse", "--run", tmp_path)
    before = read_results(tmp_path)
    mask = tmp_path / before["day/00000.jpg"]["mask"]
    mask_before = mask.read_bytes()

    run_cli_on_store(None, "fuse", "--run", tmp_path, "--policy", "other")
    assert {row["policy"] for row in read_results(tmp_path).values()} == {"other"}
    assert mask.read_bytes() != mask_before

    run_cli_on_store(None, "fuse", "--run", tmp_path, "--policy", "first")
    assert (read_results(tmp_path), mask.read_bytes()) == (before, mask_before)
