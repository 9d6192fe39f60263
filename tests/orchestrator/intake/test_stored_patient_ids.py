"""An id that DICOM would not allow still identifies its patient, in every run."""

from tests.helpers import local, photographs

PATIENT_IDS = ["x" * 65, "a\\b", "\N{RIGHT-TO-LEFT MARK}7", "007"]


def run_twice(tmp_path, file_names, *options):
    """Return the rows of results.csv, which a second run must not change."""
    input_directory, output_directory = tmp_path / "in", tmp_path / "out"
    input_directory.mkdir()
    for file_name in file_names:
        (input_directory / file_name).write_bytes(photographs.make_jpeg())
    local.run_cli("run", input_directory, "--out", output_directory, *options)
    rows = local.read_results_csv(output_directory)
    local.run_cli("run", input_directory, "--out", output_directory, *options)

    assert local.read_results_csv(output_directory) == rows
    assert all(row["cdr"] for row in rows)
    return rows


def test_a_manifest_assigns_every_id(tmp_path):
    ids_by_file = {f"{index}.jpg": patient_id for index, patient_id in enumerate(PATIENT_IDS)}
    lines = ["file,patient_id", *map(",".join, ids_by_file.items())]
    (tmp_path / "list.csv").write_text("\n".join(lines), encoding="utf-8")

    rows = run_twice(tmp_path, ids_by_file, "--manifest", tmp_path / "list.csv")

    assert {row["file"]: row["patient_id"] for row in rows} == ids_by_file


def test_a_name_pattern_assigns_every_id_verbatim(tmp_path):
    patient_ids = [*PATIENT_IDS, "007 "]
    file_names = [f"{patient_id}_R.jpg" for patient_id in patient_ids]

    rows = run_twice(tmp_path, file_names, "--name-pattern", "(?P<patient>[^_]+)_")

    assert sorted(row["patient_id"] for row in rows) == sorted(patient_ids)
