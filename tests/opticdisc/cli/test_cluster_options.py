"""Repeated options, the default of --jobs, --files-from and --shard."""

import os

import pytest
from typer.testing import CliRunner

from opticdisc.cli import build_app
from opticdisc.local.cpu_count import get_cpu_count
from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.path_list import read_path_list
from opticdisc.orchestrator.intake.shards import Shard, ShardFilter, parse_shard
from opticdisc.shared.errors import OpticDiscError
from tests.helpers import dicom_files
from tests.helpers.clinic import make_cached_jpeg, use_cached_measurements
from tests.helpers.local import read_results_csv, run_cli


@pytest.mark.parametrize(
    "arguments", ["export --out x --run a --run=b", "policy list --run a --run b"]
)
def test_repeated_single_value_option_is_a_usage_error(arguments):
    result = CliRunner().invoke(build_app(), arguments.split())

    assert result.exit_code == 2
    assert "--run is given 2 times" in result.output


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_cpu_count_follows_affinity_and_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    assert get_cpu_count(tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("é 1.jpg\nb.jpg", "utf-8"),
        ('"é 1.jpg"\r\n\r\n b.jpg \r\n', "utf-8-sig"),
        ("é 1.jpg\r\nb.jpg\r\n", "utf-16"),
        ("é 1.jpg\0b.jpg\0", "utf-8"),
    ],
)
def test_path_list_is_read_as_tools_write_it(tmp_path, monkeypatch, text, encoding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.jpg").touch()
    (tmp_path / "list").write_bytes(text.encode(encoding))

    assert list(map(str, read_path_list(tmp_path / "list"))) == ["é 1.jpg", "b.jpg"]


@pytest.mark.parametrize(("text", "message"), [("\n", "is empty"), ("a.jpg,7\n", "'a.jpg,7'")])
def test_path_list_without_an_existing_path_is_rejected(tmp_path, text, message):
    (tmp_path / "list").write_text(text)

    with pytest.raises(OpticDiscError, match=message):
        read_path_list(tmp_path / "list")


def test_missing_listed_file_fails_alone(tmp_path):
    for name in ("listed.jpg", "other.jpg"):
        (tmp_path / name).write_bytes(make_cached_jpeg(0))
    (tmp_path / "list").write_text(f"{tmp_path}/missing.jpg\n{tmp_path}/listed.jpg\n")

    with use_cached_measurements():
        run_cli("run", "--files-from", tmp_path / "list", "--out", tmp_path / "out")

    missing, listed = read_results_csv(tmp_path / "out")
    assert (missing["file"], missing["status"]) == ("missing.jpg", "failed")
    assert listed["file"] == "listed.jpg"
    assert listed["cdr"]


@pytest.mark.parametrize("text", ["0/4", "5/4", "1/0", "1", "-1/4", "/4", ""])
def test_invalid_shard_is_rejected(text):
    with pytest.raises(OpticDiscError, match="I from 1 to N"):
        parse_shard(text)


def test_patient_has_one_shard_whichever_source_names_them(tmp_path):
    for index, transfer_syntax in enumerate(("1.2.840.10008.1.2.1", "1.2.840.10008.1.2.1.99")):
        dataset = dicom_files.make_dataset(index, PatientID="p1", IssuerOfPatientID="A")
        dataset.file_meta.TransferSyntaxUID = transfer_syntax
        (tmp_path / f"{index}.dcm").write_bytes(dicom_files.to_bytes(dataset))
    (tmp_path / "p1_L.jpg").touch()
    resolver = MetadataResolver(r"(?P<patient>p\d)_")
    entries = list(walker.walk_files([tmp_path]))

    selections = {
        index: list(map(ShardFilter(Shard(index, 7), resolver, [tmp_path]).select_file, entries))
        for index in range(1, 8)
    }

    # The index must not change between releases, or a resumed job would measure other files.
    assert {index: x for index, x in selections.items() if any(x)} == {3: [True] * 3}
