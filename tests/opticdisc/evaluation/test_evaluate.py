"""The command `evaluate`, on sets with masks, with CDRs only, and without annotations."""

import cv2
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import opticdisc
from opticdisc.cli import build_app
from opticdisc.evaluation.datasets import Label, read_set
from opticdisc.evaluation.systems import find_baselines
from opticdisc.shared.decision.policy import MAX_POLICY_BYTES, load_policy
from opticdisc.training.tuning_set import record_tuning_set
from tests.helpers.photographs import write_photographs

IDS = ["00000", "00001", "00002"]


def run_cli(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


def run_evaluate(directory, labels, *options):
    (directory / "labels.csv").write_text("\n".join(labels))
    cli_result = run_cli("evaluate", directory, "--out", directory / "out", *options)
    return cli_result, pd.read_csv(directory / "out" / "photographs.csv")


@pytest.fixture
def directory(tmp_path):
    write_photographs(tmp_path / "images", len(IDS))
    return tmp_path


def test_external_masks_and_an_earlier_run_are_scored_as_baselines(directory):
    (directory / "masks").mkdir()
    (directory / "tool").mkdir()
    for name, result in zip(IDS, opticdisc.analyse_many(directory / "images"), strict=True):
        cv2.imwrite(directory / "masks" / f"{name}.png", mask := result.mask())
    cv2.imwrite(directory / "tool" / "00002.png", np.kron(mask // 127, np.ones((2, 2), np.uint8)))
    cv2.imwrite(directory / "tool" / "00001.png", mask[:500])
    run_cli("run", directory / "images", "--out", directory / "earlier")

    baseline_options = ("--beside", directory / "tool", "--beside", directory / "earlier")
    cli_result, table = run_evaluate(directory, ["id", *IDS], *baseline_options)

    assert list(table["tool: disc_dice"]) == [0, 0, pytest.approx(1, abs=0.002)]
    assert "another shape" in table["tool: reason"][1]
    assert "tool has no result for 2 of 3" in cli_result.stderr
    assert list(table["earlier: disc_dice"]) == list(table.disc_dice) == [1, 1, 1]
    assert list(table["earlier: cdr_error"]) == pytest.approx(list(table.cdr_error), abs=2e-4)
    assert (table.rim_to_disc_min - table.reference_rim_to_disc_min).abs().max() < 0.02
    assert "Summary" in cli_result.stdout.split("### ")[1]


def test_reported_cdrs_are_scored_with_a_warning_about_the_tuning_set(directory):
    labels = ["id,cdr", "00000,0.2", "00001,0.5", "00002,0.9"]
    (directory / "labels.csv").write_text("\n".join(labels))
    tuned = record_tuning_set(load_policy(), read_set(directory, "all")[:2])
    (directory / "own.toml").write_text(tuned.to_toml())

    cli_result, table = run_evaluate(directory, labels, "--policy", directory / "own.toml")

    assert list(table.cdr - table.cdr_error) == pytest.approx([0.2, 0.5, 0.9], abs=2e-4)
    assert "CDR ICC" in cli_result.stdout
    assert "Dice" not in cli_result.stdout
    assert "from 2 of these 3 photographs" in cli_result.stderr
    assert list(table.learned_from) == [1, 1, 0]
    assert tuned.version == load_policy().version


def test_unannotated_set_reports_repeatability(directory):
    cli_result, table = run_evaluate(
        directory, ["id,patient,eye", *(f"{name},=p,L" for name in IDS)]
    )

    row = cli_result.stdout.split("### Repeat")[1].splitlines()[4].split("|")
    assert float(row[5]) == pytest.approx(np.abs(np.diff(table.cdr)).mean(), abs=0.001)
    assert "Summary" not in cli_result.stdout
    assert set(table.patient) == {"'=p"}


def test_unmatched_or_ambiguous_baseline_masks_are_rejected_before_evaluation(tmp_path):
    labels = [Label(set_name="b", id="1", image=tmp_path / "1.jpg")]
    with pytest.raises(opticdisc.OpticDiscError, match="has nothing for these photographs"):
        find_baselines([tmp_path], labels)
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    assert find_baselines([tmp_path], labels)[0].predictions[0].mask == tmp_path / "b" / "1.png"
    (tmp_path / "b" / "1.bmp").touch()
    with pytest.raises(opticdisc.OpticDiscError, match="both fit the id 1"):
        find_baselines([tmp_path], labels)


def test_tuning_set_hashes_stay_within_the_policy_size_limit():
    hashes = " ".join(f"{index:010}" for index in range(9000))

    policy = record_tuning_set(load_policy().model_copy(update={"learned_from": hashes}), [])

    assert len(policy.to_toml().encode()) < MAX_POLICY_BYTES
