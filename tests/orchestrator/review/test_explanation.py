"""`opticdisc explain`, and the lookup of its argument."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from opticdisc.orchestrator.intake.incoming import SUBMIT, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.walker import stat_file
from opticdisc.orchestrator.review.lookup import find_photograph_id
from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import policies, segmentations
from opticdisc.shared.store.database import open_store
from tests.helpers import factories, photographs
from tests.helpers.factories import make_policy_toml, run_cli_on_store


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def populated_store(sqlite_url):
    with open_store(sqlite_url) as store:
        policies.activate_policy(store, parse_policy(make_policy_toml(threshold=0), "lenient"))
        factories.add_photographs(store, 1)
        yield store


def ingest_files(store, directory, files):
    for path, data in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(data)
    incoming_files = [
        IncomingFile.from_entry(stat_file(str(directory), path), SUBMIT) for path in files
    ]
    return [
        result.photograph_id for result in Intake(store, Settings()).ingest_files(incoming_files)
    ]


def test_output_lists_scores_thresholds_and_earlier_decisions(store):
    first_policy = parse_policy(make_policy_toml(threshold=0, order=("asm", "sc", "net")), "first")
    policies.activate_policy(store, first_policy)
    factories.add_photographs(store, 1)
    run_cli_on_store(store, "fuse", "--threshold", "asm=1")
    with store.read() as connection:
        method_results = segmentations.get_latest_segmentations(connection, [1])[1]

    output = run_cli_on_store(store, "explain", "day/00000.jpg")

    for method, threshold, outcome in (
        ("asm", "1.000", "below its threshold"),
        ("sc", "0.000", "chosen"),
        ("net", "0.000", "not needed"),
        ("eht", "-", "not in the order"),
    ):
        score = f"{method_results[method].confidence:.3f}"
        assert re.search(rf"{method} +{score} \(.*\) +{threshold} .* drawn +{outcome}\n", output)
    assert "sc is the first in the order (asm, sc, net) to reach its threshold" in output
    assert f"Policy: first+asm=1.0@{policies.get_active_policy(store).version}" in output
    assert re.search(rf"Earlier.*\n.*\n.* first@{first_policy.version} +measured +asm", output)


def test_output_reports_the_fallback(populated_store):
    run_cli_on_store(populated_store, "fuse", "--threshold", "asm=1", "--threshold", "sc=1")

    assert "so the fallback, sc, was taken" in run_cli_on_store(populated_store, "explain", "1")


def test_output_names_the_grader_and_the_last_automatic_decision(populated_store):
    factories.mark_ungradable(populated_store, 1)

    output = run_cli_on_store(populated_store, "explain", "id:1")

    assert "Status: ungradable\nDecided by Ada" in output
    assert "asm is the first in the order" in output


def test_image_has_a_different_contour_for_each_method(populated_store, tmp_path):
    run_cli_on_store(populated_store, "explain", "1", "--out", tmp_path / "new" / "why.png")

    image = np.asarray(Image.open(tmp_path / "new" / "why.png")).astype(int)
    is_disc = np.abs(image - (0, 229, 255)).sum(axis=2) < 60
    panels = [cell for row in np.array_split(is_disc, 2) for cell in np.array_split(row, 3, axis=1)]
    preview, result, chosen, *others = (int(panel.sum()) for panel in panels)
    assert (preview, result) == (0, chosen)
    assert len({chosen, *others}) == 4
    assert min(chosen, *others) > 300


def test_image_is_not_written_to_the_input_directory(populated_store, tmp_path, monkeypatch):
    with populated_store.write() as connection:
        connection.execute(factories.schema.files.update().values(origin=str(tmp_path.resolve())))

    image_path = Path(run_cli_on_store(populated_store, "explain", "1").rpartition(": ")[2].strip())

    assert not list(tmp_path.glob("*.png"))
    image_path.unlink()
    image_path.parent.rmdir()


def test_rejected_and_pending_files_are_explained(populated_store, tmp_path):
    ingest_files(
        populated_store,
        tmp_path / "in",
        {"empty\x1b.jpg": b"", "new.jpg": photographs.make_jpeg(5)},
    )

    output = run_cli_on_store(populated_store, "explain", "empty\x1b.jpg")

    assert "Status: failed" in output
    assert "empty\\x1b.jpg" in output
    assert "Status: pending" in run_cli_on_store(populated_store, "explain", "new.jpg")


def test_lookup_accepts_file_copy_path_name_or_id_and_rejects_ambiguity(store, tmp_path):
    names = ("a/1.jpg", "b/1.jpg", "b/only_.jpg", "b/onlyX.jpg", "2")
    files = {name: photographs.make_jpeg(seed) for seed, name in enumerate(names)}
    ids = ingest_files(store, tmp_path / "in", files)
    (tmp_path / "copy.jpg").write_bytes(files["b/1.jpg"])

    texts = ("in/a/1.jpg", "copy.jpg", "b/1.jpg", "only_.jpg", "id:2", "in/2", "3")
    assert [find_photograph_id(store, text) for text in texts] == [
        ids[i] for i in (0, 1, 1, 2, 1, 4, 2)
    ]
    for text in ("1.jpg", "2"):
        with pytest.raises(OpticDiscError, match="several photographs"):
            find_photograph_id(store, text)
    (tmp_path / "in/a/1.jpg").write_bytes(photographs.make_jpeg(9))
    for text in ("in/a/1.jpg", "%.jpg", "99", "9" * 30, ""):
        with pytest.raises(OpticDiscError, match="no photograph"):
            find_photograph_id(store, text)
