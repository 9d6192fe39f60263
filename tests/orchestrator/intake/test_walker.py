import os

import pytest

from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.scanner import Scanner


def create_files(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def list_walked_paths(root):
    return [entry.path for entry in walker.walk_files([root])]


def list_scanned_paths(root):
    signatures = {}
    scanner = Scanner(str(root), signatures.__setitem__)
    while scanner.has_pending_scans:
        scanner.poll_tree(0)
    return sorted(signatures)


@pytest.mark.parametrize("list_paths", [list_walked_paths, list_scanned_paths])
class TestBothWalks:
    def test_symbolic_links_are_followed_except_in_a_cycle(self, tmp_path, list_paths):
        create_files(tmp_path, "in/a/1.jpg", "other/2.jpg")
        (tmp_path / "in/link").symlink_to(tmp_path / "other")
        (tmp_path / "other/back").symlink_to(tmp_path / "in")

        assert list_paths(tmp_path / "in") == ["a/1.jpg", "link/2.jpg"]

    def test_own_output_is_excluded(self, tmp_path, list_paths):
        create_files(tmp_path, "1.jpg", "dicom/new/2.dcm", "sub/masks/3.png", ".opticdisc-dicom")
        create_files(tmp_path, "opticdisc.db", "results.csv", "masks/1.png", "dicom/7/2.25.1.dcm")
        # Without a marker, as in the output of 0.1.0.
        create_files(tmp_path, "labels/images/graded-1.png", "labels/labels.csv")

        assert list_paths(tmp_path) == ["1.jpg", "dicom/new/2.dcm", "sub/masks/3.png"]

    def test_a_users_own_dicom_and_labels_directories_are_input(self, tmp_path, list_paths):
        create_files(tmp_path, "opticdisc.db", "dicom/7/1.dcm", "labels/images/2.jpg")

        assert list_paths(tmp_path) == ["dicom/7/1.dcm", "labels/images/2.jpg"]


def test_a_pipe_and_a_dangling_link_are_entries_with_an_error(tmp_path):
    os.mkfifo(tmp_path / "a")
    (tmp_path / "b").symlink_to(tmp_path / "missing")

    pipe, link = walker.walk_files([tmp_path])

    assert "pipe" in pipe.read_error
    assert "No such file" in link.read_error
