import openpyxl
import pytest

from opticdisc.evaluation.datasets import read_set
from opticdisc.shared.errors import OpticDiscError


def test_labels_are_read_from_a_workbook(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "17.jpg").touch()
    workbook = openpyxl.Workbook()
    workbook.active.append(["id", "split", "cup", "disc_x", "disc_y"])
    workbook.active.append([17, "train", False, 100.125, 80])
    workbook.save(tmp_path / "labels.xlsx")

    (label,) = read_set(tmp_path, "train")

    assert (label.id, label.has_cup_annotation, label.disc_xy_px) == ("17", False, (100.125, 80))
    (tmp_path / "labels.csv").touch()
    with pytest.raises(OpticDiscError, match="both"):
        read_set(tmp_path, "train")
