"""Shards and `merge`, compared with a single run."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from opticdisc.local import merge
from opticdisc.local.output_directory import open_directory_store
from opticdisc.local.runner import Runner
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import copy_plan, result_reader, schema, store_copy
from tests.helpers import dicom_files, local
from tests.helpers.clinic import (
    grade_photograph,
    make_cached_jpeg,
    read_csv_rows,
    use_cached_measurements,
)
from tests.helpers.local import run_cli

PATTERN = ("--name-pattern", r"(?P<patient>p\d)_(?P<eye>[LR])_(?P<date>\d{8})")
TABLES = ("results.csv", "eyes.csv", "visits.csv", "patients.csv")
SEEDS_BY_PATH = {
    "a/p1_L_20240101.jpg": 0,
    "a/p2_L_20240101.jpg": 1,
    "a/p3_L_20240101.jpg": 1,
    "a-b/p1_R_20240101.jpg": 1,
    "a-b/p4_R_20240101.jpg": 0,
    # One photograph with no patient, in both shards.
    **{f"copy{index}.jpg": 0 for index in range(4)},
}


@pytest.fixture(scope="module", autouse=True)
def _cached_measurements():
    with use_cached_measurements():
        yield


def write_input(directory, files):
    for path, data in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(data)


@pytest.fixture(scope="module")
def archive(tmp_path_factory, _cached_measurements):
    root = tmp_path_factory.mktemp("archive")
    files = {path: make_cached_jpeg(seed) for path, seed in SEEDS_BY_PATH.items()}
    write_input(root / "in", files | {"p2_R_20240101.jpg": b"", "notes.txt": b"text"})
    run_cli("run", root / "in", "--out", root / "single", *PATTERN)
    for index in (1, 2):
        run_cli("run", root / "in", "--out", root / f"{index}", "--shard", f"{index}/2", *PATTERN)
    return root


@pytest.fixture
def shards(archive, tmp_path):
    return [shutil.copytree(archive / name, tmp_path / name) for name in "12"]


def read_tables(directory):
    return {name: read_csv_rows(directory / name) for name in TABLES}


def read_column(directory, name, table="results.csv", key="file"):
    return {row[key]: row[name] for row in read_csv_rows(directory / table)}


def execute_sql(directory, statement):
    with closing(sqlite3.connect(directory / "opticdisc.db")) as connection, connection:
        return connection.execute(statement).fetchall()


def grade_file(directory, path, person):
    with open_directory_store(directory) as store:
        file = next(file for file in local.list_file_results(store) if file.path == path)
        grade_photograph(store, file.result.photograph_id, person)


def test_every_column_is_copied_or_declared():
    tables = copy_plan.list_copied_tables()

    assert {*tables, *copy_plan.OMITTED_TABLES} == set(schema.metadata.tables.values())
    for table in tables:
        parents = {copy_plan.get_referenced_table(column) for column in table.c}
        assert parents <= {None, *tables}
        # A key that is not renumbered could be in two stores, and needs a rule.
        assert table in copy_plan.SHARED_TABLES or any(
            copy_plan.get_referenced_table(column) not in (None, schema.patients)
            for column in table.primary_key
        ), table.name


def test_shards_divide_the_files_and_keep_patients_whole(archive):
    first, second = (read_column(archive / name, "patient_id") for name in "12")

    assert sorted([*first, *second]) == sorted(read_column(archive / "single", "patient_id"))
    assert set(first.values()) & set(second.values()) == {""}
    assert all(any(x.startswith("copy") for x in shard) for shard in (first, second))
    assert all(any(shard.values()) for shard in (first, second))


def test_merged_shards_equal_a_single_run(archive, shards, tmp_path):
    out = tmp_path / "out"

    next((shards[0] / "overlays").rglob("*.jpg")).unlink()

    run_cli("merge", *reversed(shards), "--out", out)

    assert read_tables(out) == read_tables(archive / "single")
    for path in (archive / "single").glob("[mo]*/**/*.*g"):
        assert (out / path.relative_to(archive / "single")).read_bytes() == path.read_bytes()
    for table in set(copy_plan.list_copied_tables()) - {schema.properties}:
        query = f"SELECT count(*) FROM {table.name}"
        assert execute_sql(out, query) == execute_sql(archive / "single", query), table.name
    assert execute_sql(out, "PRAGMA foreign_key_check") == []
    secret_query = "SELECT value FROM properties WHERE name = 'secret'"
    assert len({execute_sql(x, secret_query)[0] for x in (out, *shards)}) == 3

    decisions = execute_sql(out, "SELECT id FROM decisions")
    run_cli("run", archive / "in", "--out", out, *PATTERN)
    assert read_tables(out) == read_tables(archive / "single")
    assert execute_sql(out, "SELECT id FROM decisions") == decisions


def test_decisions_and_referrals_survive(shards, tmp_path):
    expected_patients = {}
    for shard, person in zip(shards, ("Ada", "Bo"), strict=True):
        patient_ids = read_column(shard, "patient_id")
        grade_file(shard, next(x for x in patient_ids if x.startswith("copy")), person)
        run_cli("referral", max(patient_ids.values()), "--status", "open", "--run", shard)
        expected_patients |= {x["patient_id"]: x for x in read_csv_rows(shard / "patients.csv")}
    # A copy repeats every row of its original.
    copy = shutil.copytree(shards[1], tmp_path / "copy")
    out = tmp_path / "out"

    run_cli("merge", *shards, copy, "--out", out)

    assert {x["patient_id"]: x for x in read_csv_rows(out / "patients.csv")} == expected_patients
    assert len(read_csv_rows(out / "results.csv")) == len(SEEDS_BY_PATH) + 2
    assert read_column(out, "reviewed_by")["copy0.jpg"] == "Bo"
    with open_directory_store(out) as store, store.read() as connection:
        copied = next(x for x in local.list_file_results(store) if x.path == "copy0.jpg")
        history = result_reader.list_history(connection, copied.result.photograph_id)
    assert sorted(x.person for x in history if x.person) == ["Ada", "Bo"]
    query = (
        "SELECT e.patient_id, p.identity FROM referral_events e "
        "JOIN referral_photographs ON event_id = e.id JOIN photographs p ON p.id = photograph_id"
    )
    expected_links = [row for shard in shards for row in execute_sql(shard, query)]
    assert len(expected_links) >= 2
    assert sorted(execute_sql(out, query)) == sorted(expected_links)


def test_merged_patients_stay_merged(archive, shards, tmp_path):
    edited, opposite = (shutil.copytree(archive / "single", tmp_path / x) for x in "ab")
    run_cli("merge-patients", "p1", "p2", "--yes", "--run", edited)
    run_cli("merge-patients", "p2", "p1", "--yes", "--run", opposite)
    with pytest.raises(OpticDiscError, match="disagree on whom patient"):
        run_cli("merge", edited, opposite, "--out", tmp_path / "out")

    run_cli("merge", *shards, edited, "--out", tmp_path / "out")

    assert read_tables(tmp_path / "out") == read_tables(edited)


def test_forgotten_patient_does_not_return(archive, tmp_path):
    data = dicom_files.to_bytes(dicom_files.make_dataset(0, PatientID="ERASED-ID"))
    write_input(tmp_path / "in", {"a.dcm": data})
    run_cli("run", tmp_path / "in", "--out", tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    run_cli("forget", "--patient", "ERASED-ID", "--yes", "--run", tmp_path / "b")
    out = tmp_path / "out"

    output = run_cli("merge", tmp_path / "a", tmp_path / "b", "--out", out)

    assert "erased them: 1." in output
    assert b"ERASED-ID" not in (out / "opticdisc.db").read_bytes()
    assert "Left out 1 file" in run_cli("run", tmp_path / "in", "--out", out)


def test_one_id_of_two_issuers_stays_two_patients(tmp_path):
    for issuer in "AB":
        dataset = dicom_files.make_dataset(0, PatientID="7", IssuerOfPatientID=issuer)
        write_input(tmp_path / issuer, {f"{issuer}.dcm": dicom_files.to_bytes(dataset)})
        run_cli("run", tmp_path / issuer, "--out", tmp_path / f"out{issuer}")

    output = run_cli("merge", tmp_path / "outA", tmp_path / "outB", "--out", tmp_path / "out")

    assert read_column(tmp_path / "out", "patient_id") == {"A.dcm": "7", "B.dcm": "7@B"}
    assert len(read_csv_rows(tmp_path / "out/patients.csv")) == 2
    assert "sop_instance_uid" in output


def test_corrected_patient_reaches_the_shard_that_had_the_file(tmp_path):
    write_input(tmp_path / "in", {"a.jpg": make_cached_jpeg(0)})
    manifest, shards = tmp_path / "manifest.csv", [tmp_path / "1", tmp_path / "2"]
    for patient_id in ("p1", "p2"):
        manifest.write_text(f"file,patient_id\na.jpg,{patient_id}\n")
        for shard in shards:
            options = ("--out", shard, "--shard", f"{shard.name}/2", "--manifest", manifest)
            run_cli("run", tmp_path / "in", *options)

    run_cli("merge", *shards, "--out", tmp_path / "out")

    assert all(read_column(shard, "patient_id") == {"a.jpg": "p2"} for shard in shards)
    assert [x["patient_id"] for x in read_csv_rows(tmp_path / "out/results.csv")] == ["p2"]


@pytest.mark.parametrize(
    ("module", "name"), [(store_copy, "restore_order"), (merge, "write_results")]
)
def test_interrupted_merge_is_repeated(archive, shards, tmp_path, module, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_cli("merge", *shards, "--out", tmp_path / "out")

    run_cli("merge", *shards, "--out", tmp_path / "out")

    assert read_tables(tmp_path / "out") == read_tables(archive / "single")


def test_incomplete_input_is_named(archive, shards, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with pytest.raises(OpticDiscError, match="Missing shard 2/2"):
        run_cli("merge", shards[0], "--out", out)
    with pytest.raises(OpticDiscError, match="holds shard 1/2"):
        run_cli("run", archive / "in", "--out", shards[0], "--shard", "2/2")
    run_cli("run", archive / "in/notes.txt", "--out", shards[1], "--shard", "2/2")
    with pytest.raises(OpticDiscError, match="given different files or patients"):
        run_cli("merge", *shards, "--out", out)
    monkeypatch.setattr(Runner, "run_jobs", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_cli("run", archive / "in", "--out", shards[1], "--shard", "2/2")
    with pytest.raises(OpticDiscError, match=r"Not finished: .*\(shard 2/2\)"):
        run_cli("merge", *shards, "--out", out)
    assert not out.exists()

    run_cli("merge", shards[0], "--out", out, "--allow-partial")

    assert read_column(out, "cdr") == read_column(shards[0], "cdr")
    with pytest.raises(OpticDiscError, match="not merged from these directories"):
        run_cli("merge", archive / "single", "--out", out)


def test_different_models_and_policies_need_consent(shards, tmp_path):
    out = tmp_path / "out"
    execute_sql(shards[1], "UPDATE results SET model_version = 'sc-other' WHERE method = 'sc'")
    with pytest.raises(OpticDiscError, match="with sc-other"):
        run_cli("merge", *shards, "--out", out)
    run_cli("fuse", "--policy", "paper", "--run", shards[1])
    with pytest.raises(OpticDiscError, match="has paper"):
        run_cli("merge", *shards, "--out", out)

    run_cli("merge", *shards, "--out", out, "--allow-mixed")

    expected = read_column(shards[1], "policy") | read_column(shards[0], "policy")
    assert read_column(out, "policy")["a/p1_L_20240101.jpg"] == expected["a/p1_L_20240101.jpg"]
    assert set(read_column(out, "policy").values()) == set(expected.values())
