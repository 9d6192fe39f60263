"""A clinic's day through the real commands and pages, with supplied cups of known sizes."""

import csv
import io
import re
import shutil

import cv2
import numpy as np
import pytest

from opticdisc.orchestrator.screening import registration
from opticdisc.orchestrator.screening.history import UnknownPatientError
from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.store import policies
from opticdisc.shared.store.database import open_store
from tests.helpers import photographs, review
from tests.helpers.clinic import (
    Clinic,
    make_cached_jpeg,
    read_csv_rows,
    run_cli,
    use_cached_measurements,
)

PATTERN = r"(?P<patient>[^_]+)_(?P<date>[\d-]+)_(?P<eye>[LR])"
POLICY = """
flags = {cdr_limit=0.6, asymmetry_limit=0.2, cdr_band=0.05, asymmetry_band=0.03, change_limit=0.1}
review = {max_disc_risk=1, min_quality=0}
"""
# Each file's seed, and the CDR that its cup is drawn at. An odd seed shows another eye.
FILES = {
    "calm-0042_2025-06-02_L": (0, 0.35),
    "large_2025-06-02_L": (0, 0.8),
    "wide_2025-06-02_L": (0, 0.68),
    "grown-0077_2024-06-02_L": (0, 0.3),
    "grown-0077_2025-06-02_L": (2, 0.45),
    "=mixed_2024-06-02_L": (0, 0.3),
    "=mixed_2025-06-02_L": (1, 0.45),
}
ACTIONS = [
    *(("large", "refer"), ("wide", "refer"), ("grown-0077", "refer")),
    *(("'=mixed", "review"), ("spoilt", "retake"), ("calm-0042", "routine")),
]
_GET_CENTRE_AND_ROTATION_JS = """(outline) => {
    const [{ x, y, width, height }, { a, b }] = [outline.getBoundingClientRect(), outline.getCTM()];
    return [x + width / 2, y + height / 2, (Math.atan2(b, a) * 180) / Math.PI];
}"""


def _encode_cup_mask(row, cdr):
    mask = np.zeros((photographs.SIZE_PX,) * 2, np.uint8)
    centre = [round(16 * float(row[name])) for name in ("disc_x_px", "disc_y_px")]
    cv2.circle(mask, centre, round(8 * cdr * float(row["disc_height_px"])), 255, -1, shift=4)
    return cv2.imencode(".png", mask)[1].tobytes()


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    clinic = Clinic(tmp_path_factory.mktemp("clinic"))
    (policy := clinic.root_directory / "clinic.toml").write_text(POLICY)
    (cups := clinic.root_directory / "cups").mkdir()
    for name, (seed, _) in FILES.items():
        clinic.write_input(f"{name}.jpg", make_cached_jpeg(seed))
    clinic.write_input("spoilt_2025-06-02_R.jpg", make_cached_jpeg(0)[:2000])
    with use_cached_measurements():
        clinic.run_pipeline("--name-pattern", PATTERN, "--policy", policy)
        rows = {row["file"].lstrip("'"): row for row in clinic.read_rows().values()}
        for name, (_, cdr) in FILES.items():
            (cups / f"{name}.png").write_bytes(_encode_cup_mask(rows[f"{name}.jpg"], cdr))
        clinic.output = clinic.run_pipeline("--name-pattern", PATTERN, "--cups", cups)
    return clinic


@pytest.fixture
def clinic(first_day, tmp_path):
    shutil.copytree(first_day.output_directory, tmp_path / "out")
    return Clinic(tmp_path)


def read_actions(directory):
    return [(row["patient_id"], row["action"]) for row in read_csv_rows(directory / "patients.csv")]


def test_a_run_lists_its_patients_with_the_most_urgent_first(first_day):
    assert read_actions(first_day.output_directory) == ACTIONS
    assert re.search(r"6 patients\s+3 refer\s+1 review\s+1 retake\s+1 routine", first_day.output)
    changes = {
        x["patient_id"]: x
        for x in read_csv_rows(first_day.output_directory / "eyes.csv")
        if x["change"]
    }
    grown, mixed = changes.pop("grown-0077"), changes.pop("'=mixed")
    assert (grown["change"], grown["previous_date"]) == ("larger", "2024-06-02")
    assert float(grown["cdr_change"]) == pytest.approx(0.15, abs=0.03)
    assert (mixed["change"], mixed["cdr_change"], changes) == ("other_eye", "", {})


def test_dry_run_and_new_limit_reuse_stored_registrations(clinic, monkeypatch):
    monkeypatch.delattr(registration, "match_keypoints")
    assert "3 patients before and 2 after" in clinic.run_command(
        "fuse", "--capacity", 2, "--dry-run"
    )
    assert read_actions(clinic.output_directory) == ACTIONS
    clinic.run_command("fuse", "--cdr-limit", 0.77)
    assert dict(read_actions(clinic.output_directory)) == dict(ACTIONS) | {"wide": "routine"}


def test_the_pages_agree_with_the_tables_after_each_change(clinic):
    with clinic.open_store() as store:
        client = review.create_client(store)
        for change in (
            ("fuse", "--cdr-limit", 0.77),
            ("correct", "=mixed_2025-06-02_L.jpg", "--eye", "R"),
            ("forget", "--before", "2025-01-01", "--yes"),
        ):
            clinic.run_command(*change)
            for name in ("patients.csv", "eyes.csv"):
                served = list(csv.DictReader(io.StringIO(client.get(f"/{name}").text)))
                exported = read_csv_rows(clinic.output_directory / name)
                assert served == [{key: row[key] for key in served[0]} for row in exported]
        assert not clinic.find_outputs_containing("2024-06-02")
        assert "No picture" in client.get("/patient?patient_id=spoilt").text
        assert client.get("/patient?patient_id=nobody").status_code == 404
        assert client.get("/photographs.csv?status=all").text.count("2025-06-02_") == 6
        by_cdr = re.findall(r"<bdi>(.*?)</bdi>", client.get("/eyes?order=cdr").text)
        assert (by_cdr[:2], by_cdr[-1]) == (["large", "wide"], "spoilt")
        assert 'id="would-refer">2<' in client.get("/patients?cdr_limit=0.6&capacity=").text


def test_patient_list_is_refreshed_after_grading_correction_and_policy_change(database_url):
    def fetch_actions():
        rows = csv.DictReader(io.StringIO(client.get("/patients.csv").text))
        return [[row["patient_id"], row["action"]] for row in rows]

    with open_store(database_url) as store:
        policies.activate_policy(store, parse_policy(POLICY))
        client = review.create_grader_client(store, "Ada")
        id_ = review.add_case(store, 0, "measured", cdr=0.7, patient_id="A", eye="R")
        assert fetch_actions() == [["A", "refer"]]
        policies.activate_policy(store, parse_policy(POLICY).replace_cdr_limit(0.9))
        assert fetch_actions() == [["A", "routine"]]
        review.post_action(client, id_, status="ungradable").raise_for_status()
        assert fetch_actions() == [["A", "retake"]]
        client.post(f"/api/photographs/{id_}/patient", json={"patient_id": "B"}).raise_for_status()
        assert fetch_actions() == [["B", "retake"]]
        for url in (
            "/patients?patient=b&order=cdr",
            "/eyes?since=2001-01-01",
            "/patient?patient_id=B",
        ):
            assert "<bdi>B</bdi>" in client.get(url).text


def test_pseudonymisation_and_erasure_cover_the_tables_and_the_patient_report(clinic):
    study, sheet = clinic.root_directory / "study", clinic.root_directory / "study" / "sheet.html"
    run_cli("export", "--run", clinic.output_directory, "--out", study, "--anonymous")
    clinic.run_command("sheet", "grown-0077", "--out", sheet, "--anonymous")
    assert [action for _, action in read_actions(study)] == [action for _, action in ACTIONS]
    assert read_actions(study)[2][0] in sheet.read_text("utf-8")
    assert "larger" in [row["change"] for row in read_csv_rows(study / "eyes.csv")]
    assert not [x for x in study.rglob("*.*") if b"grown-0077" in x.read_bytes()]
    clinic.run_command("forget", "--patient", "grown-0077", "--yes")
    assert not clinic.find_outputs_containing("grown-0077")
    with pytest.raises(UnknownPatientError):
        clinic.run_command("sheet", "grown-0077", "--out", sheet)


def test_flicker_view_is_registered_report_lists_patients_and_sheet_is_one_page(clinic, program):
    program("chromium")
    clinic.run_command(
        "sheet", "grown-0077", "--out", sheet := clinic.root_directory / "sheet.html"
    )
    with (
        review.serve_review_page(clinic.output_directory) as link,
        review.launch_chromium() as browser,
    ):
        page, page_errors = browser.new_page(), []
        page.on("pageerror", page_errors.append)
        page.goto(link.replace("/?", "/patients?action=refer&"))
        page.get_by_role("link", name="grown-0077").click()
        page.wait_for_load_state()
        current = page.locator(".flicker .now .disc .halo").evaluate(_GET_CENTRE_AND_ROTATION_JS)
        page.keyboard.press("f")
        assert page.locator(".flicker .now .disc").is_hidden()
        previous = page.locator(".flicker .then .disc .halo").evaluate(_GET_CENTRE_AND_ROTATION_JS)
        assert previous[:2] == pytest.approx(current[:2], abs=15)
        earlier_deg, later_deg = map(photographs.get_rotation_deg, (0, 2))
        assert previous[2] - current[2] == pytest.approx(earlier_deg - later_deg, abs=2)

        page.goto((clinic.output_directory / "report.html").as_uri())
        assert page.locator("#list .action").all_inner_texts() == [x.title() for _, x in ACTIONS]

        page.goto(sheet.as_uri())
        assert len(re.findall(rb"/Type /Page\b", page.pdf(prefer_css_page_size=True))) == 1
        assert not page_errors
    assert not re.search(r'(?:href|src)="(?!data:)', sheet.read_text("utf-8"))


def test_rotated_image_is_registered_and_mirrored_image_is_another_eye():
    disc = photographs.make_photograph(0, 1400)[445:829, 40:424]
    rotation = cv2.getRotationMatrix2D((200, 185), 170, 1.1)
    original, rotated, mirrored, blank = (
        registration.detect_keypoints(photographs.encode_image(np.ascontiguousarray(rgb)))
        for rgb in (disc, cv2.warpAffine(disc, rotation, (384, 384)), disc[:, ::-1], disc * 0)
    )
    matrix = np.reshape(registration.match_keypoints(rotated, original).matrix, (3, 2)).T
    for point in ([100, 100, 1], [280, 250, 1]):
        assert matrix @ point == pytest.approx(rotation @ point, abs=2)
    assert registration.match_keypoints(original, mirrored).is_same_eye is False
    assert registration.match_keypoints(original, blank).is_same_eye is None
