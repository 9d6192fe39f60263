import tracemalloc
from datetime import date, datetime
from unittest.mock import Mock

import openpyxl
import pytest
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.incoming import to_storable_text
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.shared.errors import OpticDiscError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.settings import Settings
from opticdisc.shared.store.database import open_store

MARCH_4 = date(2024, 3, 4)
EXPECTED_HEADER = Header(patient_id="007", eye="R", acquisition_date=MARCH_4)
PATTERN = r"(?P<patient>[^_]+)_(?P<eye>[A-Za-z]+)_(?P<date>[\d-]+)"


@pytest.fixture
def load_manifest(tmp_path):
    def load(text):
        (tmp_path / "list.csv").write_text(text, encoding="utf-8")
        return MetadataResolver(manifest=tmp_path / "list.csv")

    return load


def test_a_pattern_matches_the_file_name():
    assert (
        MetadataResolver(PATTERN).fill_header(Header(), "a_b/007_od_20240304.jpg")
        == EXPECTED_HEADER
    )


def test_a_pattern_with_a_slash_matches_the_relative_path():
    resolver = MetadataResolver(r"(?P<patient>[^/]+)/(?P<date>[^/]+)/(?P<eye>\w+)\.")

    assert resolver.fill_header(Header(), "007/2024-03-04/right.png") == EXPECTED_HEADER


def test_a_name_that_does_not_match_stays_unknown():
    assert MetadataResolver(PATTERN).fill_header(Header(), "IMG0001.jpg") == Header()


def test_a_files_own_header_is_never_overridden():
    header = Header(patient_id="from DICOM", eye="L")

    resolved = MetadataResolver(PATTERN).fill_header(header, "007_R_20240304.dcm")

    assert (resolved.patient_id, resolved.eye, resolved.acquisition_date) == (
        "from DICOM",
        "L",
        MARCH_4,
    )


def test_an_ambiguous_date_in_a_name_fails_that_file():
    with pytest.raises(UnreadableError, match="ambiguous"):
        MetadataResolver(PATTERN).fill_header(Header(), "007_R_04-03-2024.jpg")


@pytest.mark.parametrize("pattern", ["(?P<patient>", r"(\d+)", r"(?P<pateint>\d+)"])
def test_an_invalid_pattern_is_rejected_with_an_example(pattern):
    with pytest.raises(OpticDiscError, match="as in"):
        MetadataResolver(pattern)


@pytest.mark.parametrize(
    "file", ["a/1.jpg", r".\A\1.JPG", "a/1", "1.jpg", "export/a/1.jpg", r"D:\fundus\a\1.jpg"]
)
def test_a_manifest_may_spell_a_path_in_any_usual_way(load_manifest, tmp_path, file):
    resolver = load_manifest(
        f"File Name;Patient ID;Laterality;Study date\n{file};007;Right eye;04.03.2024\n"
    )

    assert resolver.fill_header(Header(), "a/1.jpg", tmp_path / "export") == EXPECTED_HEADER
    assert resolver.fill_header(Header(), "a/2.jpg", tmp_path / "export") == Header()


def test_a_row_does_not_match_the_same_name_in_another_directory(load_manifest, tmp_path):
    resolver = load_manifest("file,patient_id\na/1.jpg,007\n")

    assert resolver.fill_header(Header(), "b/1.jpg", tmp_path) == Header()
    assert resolver.fill_header(Header(), "1.jpg", tmp_path) == Header()


def test_a_bare_name_that_matches_two_files_is_rejected(load_manifest, tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "1.jpg").touch()

    with pytest.raises(UnreadableError, match=r"line 2 .* several folders"):
        load_manifest("file,patient_id\n1.jpg,007\n").fill_header(Header(), "a/1.jpg", tmp_path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1.jpg,007,L,04/03/2024", "line 2: the date is ambiguous"),
        ("1.jpg,007,L,45355", "line 2: the date looks like a spreadsheet's day number"),
        ("1.jpg,007,L,\n1.JPG,008,L,", "line 3: line 2 says otherwise"),
        (",007,L,", "line 2: it names no file"),
        ("1.jpg,,,", "says nothing"),
    ],
)
def test_an_invalid_manifest_is_rejected_with_its_line_number(load_manifest, rows, message):
    with pytest.raises(OpticDiscError, match=message):
        load_manifest(f"file,patient_id,eye,date\n{rows}\n")


@pytest.mark.parametrize(
    ("cells", "message", "expected"),
    [
        ("007,L,soon", "the date is no past date", Header(patient_id="007", eye="L")),
        ("007,both,", "the eye is neither", Header(patient_id="007")),
        ("#REF!,L,", "the patient id is a spreadsheet's error", Header(eye="L")),
        ("1.23457E+11,L,", "a spreadsheet has rounded", Header(eye="L")),
        (f"{'x' * 257},L,", "a value is no text", Header(eye="L")),
    ],
)
def test_an_invalid_cell_rejects_only_its_file(load_manifest, cells, message, expected):
    resolver = load_manifest(f"file,patient_id,eye,date\n1.jpg,{cells}\n2.jpg,007,R,2024-03-04\n")

    with pytest.raises(UnreadableError, match=f"line 2 of the manifest, {message}") as error:
        resolver.fill_header(Header(), "1.jpg")
    assert error.value.header == expected
    assert resolver.fill_header(Header(), "2.jpg") == EXPECTED_HEADER


def test_an_invalid_value_that_the_header_overrides_is_ignored():
    resolved = MetadataResolver(PATTERN).fill_header(Header(eye="R"), "007_XY_20240304.dcm")

    assert resolved == EXPECTED_HEADER


def test_an_id_that_dicom_forbids_is_not_given_to_a_file_with_a_study(load_manifest):
    resolver = load_manifest("file,patient_id\n1.dcm,a\\b\n")

    with pytest.raises(UnreadableError, match="DICOM allows"):
        resolver.fill_header(Header(study_uid="1.2"), "1.dcm")


def test_a_backtracking_pattern_rejects_only_the_name_that_times_out():
    resolver = MetadataResolver(r"(?P<patient>(\w+ ?)+)_(?P<eye>OD|OS)")

    with pytest.raises(UnreadableError, match="timed out"):
        resolver.fill_header(Header(), f"{'x' * 80}.jpg")
    assert resolver.fill_header(Header(), "A B_OD.jpg") == Header(patient_id="A B", eye="R")


@pytest.mark.parametrize("names", [("a", "b"), ("a\udcfc", "b\udcfc")])
def test_a_bare_name_is_ambiguous_across_symlinks_after_one_walk(tmp_path, monkeypatch, names):
    root = tmp_path.resolve() / "in"
    root.mkdir()
    (tmp_path / "link").symlink_to(root)
    for index, name in enumerate(names):
        create_file(tmp_path / f"target{index}/1.jpg")
        (root / name).symlink_to(tmp_path / f"target{index}")
    (tmp_path / "list.csv").write_text("file,patient_id\n1.jpg,P1\n")
    monkeypatch.setattr(walker, "walk_files", walk_files := Mock(wraps=walker.walk_files))
    resolver = MetadataResolver(manifest=tmp_path / "list.csv", input_paths=[tmp_path / "link"])

    for name in names:
        with pytest.raises(UnreadableError, match="several folders"):
            resolver.fill_header(Header(), to_storable_text(f"{name}/1.jpg"), root)
    assert walk_files.call_count == 1


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_a_later_file_of_the_same_name_does_not_get_the_first_files_patient(
    load_manifest, tmp_path
):
    resolver = load_manifest("file,patient_id\n1.jpg,007\n")
    create_file(tmp_path / "a/1.jpg")
    assert resolver.fill_header(Header(), "a/1.jpg", tmp_path).patient_id == "007"

    create_file(tmp_path / "b/1.jpg")

    with pytest.raises(UnreadableError, match="several folders"):
        resolver.fill_header(Header(), "b/1.jpg", tmp_path)


def test_a_row_that_matches_in_two_input_directories_is_rejected(tmp_path):
    for path in ("a/x/1.jpg", "b/x/1.jpg", "a/2.jpg", "b/2.jpg", "a/x/3.jpg", "b/y/3.jpg"):
        create_file(tmp_path / path)
    (tmp_path / "list.csv").write_text("file,patient_id\nx/1.jpg,1\nb/2.jpg,2\nx/3.jpg,3\n")
    resolver = MetadataResolver(
        manifest=tmp_path / "list.csv", input_paths=[tmp_path / "a", tmp_path / "b"]
    )

    with pytest.raises(UnreadableError, match="several folders"):
        resolver.fill_header(Header(), "x/1.jpg", tmp_path / "a")
    assert [
        resolver.fill_header(Header(), "2.jpg", tmp_path / name).patient_id for name in "ab"
    ] == ["", "2"]
    assert resolver.fill_header(Header(), "x/3.jpg", tmp_path / "a").patient_id == "3"


@pytest.mark.parametrize(
    ("cell_value", "epoch"),
    [
        (MARCH_4, WINDOWS_EPOCH),
        (datetime.fromisoformat("2024-03-04 23:30"), MAC_EPOCH),
        (45355, WINDOWS_EPOCH),
        (45355.9, WINDOWS_EPOCH),
        (43893, MAC_EPOCH),
        ("04.03.2024", WINDOWS_EPOCH),
    ],
)
def test_a_workbook_yields_its_dates_and_formatted_ids(tmp_path, cell_value, epoch):
    workbook = openpyxl.Workbook()
    workbook.epoch = epoch
    workbook.active.append(["File", "Patient", "Eye", "Date"])
    workbook.active.append(["1.jpg", 7, "OD", cell_value])
    workbook.active["B2"].number_format = "000"
    workbook.save(tmp_path / "list.xlsx")

    assert (
        MetadataResolver(manifest=tmp_path / "list.xlsx").fill_header(Header(), "1.jpg")
        == EXPECTED_HEADER
    )


def test_files_whose_paths_share_a_checksum_keep_their_own_patients(load_manifest):
    resolver = load_manifest("file,patient_id\nplumless,1\nbuckeroo,2\nplumless,1\n")

    assert [
        resolver.fill_header(Header(), name).patient_id for name in ("plumless", "buckeroo")
    ] == ["1", "2"]


def test_a_long_manifest_uses_little_memory_per_row(load_manifest):
    rows = "".join(f"D:/fundus/{n}/right.jpg,P{n},R,2024-03-04\n" for n in range(5000))
    text = f"file,patient_id,eye,date\n{rows}"
    load_manifest("file,date\n1.jpg,2024-03-04\n")
    tracemalloc.start()
    try:
        resolver = load_manifest(text)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert resolver.fill_header(Header(), "4321/right.jpg").patient_id == "P4321"
    assert peak_bytes < 250 * 5000


def test_a_path_is_not_confused_with_one_that_it_is_a_suffix_of(load_manifest):
    resolver = load_manifest(
        "file,patient_id\n11.jpg,1\n/x/a/2.jpg,2\n/y/ba/2.jpg,3\ny/a/2.jpg,4\n"
    )

    assert resolver.fill_header(Header(), "1.jpg") == Header()
    assert resolver.fill_header(Header(), "a/2.jpg").patient_id == "2"
    with pytest.raises(UnreadableError, match=r"line 3 .* several folders"):
        resolver.fill_header(Header(), "2.jpg")


def test_the_stored_metadata_hash_is_stable(sqlite_url):
    """If it changed, every file of an existing store would be read again."""
    with open_store(sqlite_url) as store:
        intake = Intake(store, Settings(), MetadataResolver(PATTERN))

    assert intake.hash_metadata("007_R_20240304.jpg", None) == "1c9fa30678fab9d7226e33e5b91bd5e4"
