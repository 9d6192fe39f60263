"""`forget` leaves no trace of a patient, and removes nothing of anybody else."""

import pytest
import sqlalchemy as sa

from opticdisc.orchestrator.intake.own_output import EXPORT_INDEX_NAME
from opticdisc.shared.store.database import Store, open_store
from tests.helpers import factories
from tests.helpers.clinic import Clinic, make_cached_jpeg, use_cached_measurements
from tests.helpers.local import run_cli

PATTERN_OPTIONS = ("--name-pattern", r"(?P<patient>[A-Z]+\d)_(?P<eye>[LR])")


@pytest.fixture
def clinic(tmp_path):
    with use_cached_measurements():
        yield Clinic(tmp_path)


def list_images(directory):
    paths = [*directory.glob("masks/**/*"), *directory.glob("overlays/**/*")]
    return sorted(path.relative_to(directory).as_posix() for path in paths)


@pytest.mark.parametrize("content", [b"", b"\xff\xd8\xff\xe0 truncated"])
def test_rejected_file_stays_erased_after_its_directory_is_renamed(clinic, content):
    for patient_id in ("PLANTED1", "OTHER2"):
        clinic.write_input(f"monday/{patient_id}/{patient_id}_R.jpg", content)
    clinic.write_input("monday/PLANTED1/notes.txt", b"notes")
    clinic.run_pipeline(*PATTERN_OPTIONS)
    clinic.run_command("forget", "--patient", "PLANTED1", "--yes")

    (clinic.input_directory / "monday").rename(clinic.input_directory / "tuesday")
    clinic.run_pipeline(*PATTERN_OPTIONS)

    assert clinic.find_outputs_containing("PLANTED1") == []
    assert clinic.read_column("patient_id")["tuesday/OTHER2/OTHER2_R.jpg"] == "OTHER2"


@pytest.mark.parametrize("missing_names", [[EXPORT_INDEX_NAME], [EXPORT_INDEX_NAME, "results.csv"]])
def test_images_are_erased_without_the_export_index(clinic, missing_names):
    clinic.write_input("PLANTED1/PLANTED1_R.jpg", make_cached_jpeg(0))
    clinic.write_input("OTHER2_R.jpg", make_cached_jpeg(1))
    clinic.run_pipeline(*PATTERN_OPTIONS)
    (clinic.output_directory / "masks" / "foreign.png").touch()
    for name in missing_names:
        (clinic.output_directory / name).unlink()

    clinic.run_command("forget", "--patient", "PLANTED1", "--yes")

    assert clinic.find_outputs_containing("PLANTED1") == []
    assert list_images(clinic.output_directory) == [
        "masks/OTHER2_R.jpg.png",
        "masks/foreign.png",
        "overlays/OTHER2_R.jpg.jpg",
    ]


@pytest.mark.parametrize(
    "table",
    [
        "file,mask,overlay\na.jpg,masks/a.png,",
        "file,folder,duplicate_of,mask,overlay\na.jpg,,,masks/../masks/a.png\nb.jpg",
    ],
)
def test_export_keeps_an_image_that_it_did_not_write(sqlite_url, tmp_path, table):
    open_store(sqlite_url).close()
    (tmp_path / "out" / "masks").mkdir(parents=True)
    (tmp_path / "out" / "masks" / "a.png").touch()
    (tmp_path / "out" / "results.csv").write_text(table)

    run_cli("export", "--out", tmp_path / "out", OPTICDISC_DATABASE_URL=sqlite_url)

    assert list_images(tmp_path / "out") == ["masks/a.png"]


def test_ids_and_paths_are_accepted_as_results_csv_spells_them(clinic, tmp_path):
    clinic.write_input("-a.jpg", make_cached_jpeg(0))
    clinic.write_input("b.jpg", make_cached_jpeg(1))
    clinic.run_pipeline(*clinic.write_manifest("-a.jpg,=1+1,R,,", "b.jpg,OTHER2,R,,"))
    assert clinic.read_column("patient_id")["'-a.jpg"] == "'=1+1"

    output = clinic.run_command("explain", "'-a.jpg", "--out", tmp_path / "explain.png")
    clinic.run_command("forget", "--patient", "'=1+1", "--yes")

    assert output.startswith("File: -a.jpg")
    assert clinic.read_column("patient_id") == {"b.jpg": "OTHER2"}


@pytest.mark.parametrize("other_count", [0, 2])
def test_postgres_statistics_do_not_keep_the_patient(postgres_url, tmp_path, other_count):
    count_samples = sa.text("SELECT count(*) FROM pg_stats s WHERE s::text LIKE '%PLANTED%'")
    select_columns = sa.text(
        "SELECT table_name, column_name, data_type, collation_name, column_default"
        " FROM information_schema.columns WHERE table_schema = 'public' ORDER BY 1, 2"
    )
    with open_store(postgres_url) as store, Store(postgres_url, binary=False) as observer:
        factories.add_photographs(store, 2, patient_id="PLANTED1", patient_name="PLANTED^Jane")
        if other_count:
            factories.add_photographs(store, other_count, first_seed=2, patient_id="OTHER2")
        factories.run_cli_on_store(store, "export", "--out", tmp_path)
        with observer.read() as connection:
            connection.exec_driver_sql("ANALYZE")
            assert connection.scalar(count_samples) > 0
            expected_columns = connection.execute(select_columns).all()

            factories.run_cli_on_store(store, "forget", "--patient", "PLANTED1", "--yes")

            assert connection.scalar(count_samples) == 0
            assert connection.execute(select_columns).all() == expected_columns
