"""Flags, and eyes.csv."""

import csv
from datetime import date
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opticdisc.orchestrator.export import writer
from opticdisc.orchestrator.screening.flags import FLAGS, flag_eye
from opticdisc.shared.decision.policy import FlagLimits, load_policy
from opticdisc.shared.results import EyeMeasurement
from opticdisc.shared.store import photographs, policies, schema
from opticdisc.shared.store.database import open_store
from tests.helpers import factories
from tests.helpers.dicom_peers import add_decision

LIMITS = FlagLimits(cdr_limit=0.6, asymmetry_limit=0.2, cdr_band=0.05, change_limit=0.08)
MAY, JUNE = date(2025, 5, 1), date(2025, 6, 1)
_ids = count(1)


def make_measurement(cdr, status="measured", half_width=0.05):
    return EyeMeasurement(status, cdr, cdr - half_width, cdr + half_width)


@pytest.mark.parametrize(
    ("eye", "other", "flag"),
    [
        (make_measurement(0.70), None, "above_limit"),
        (make_measurement(0.60, half_width=0.2), None, "above_limit"),
        (make_measurement(0.40, half_width=0.3), None, "below_limit"),
        (make_measurement(0.62, "review"), None, "borderline"),
        (make_measurement(0.57), None, "borderline"),
        (make_measurement(0.50), None, "below_limit"),
        (EyeMeasurement("ungradable"), make_measurement(0.3), "not_assessed"),
        (make_measurement(0.30, "review"), None, "not_assessed"),
        (make_measurement(0.95, "review"), None, "above_limit"),
        (make_measurement(0.50), make_measurement(0.20), "above_limit"),
        (make_measurement(0.50), make_measurement(0.32), "borderline"),
        (make_measurement(0.20), make_measurement(0.50), "below_limit"),
        (make_measurement(0.50), make_measurement(0.20, "review"), "below_limit"),
        (make_measurement(0.50), EyeMeasurement("ungradable"), "below_limit"),
    ],
)
def test_an_eye_is_flagged_by_its_cdr_and_by_the_other_eye(eye, other, flag):
    assert flag_eye(LIMITS, eye, other).flag == flag


@given(*[st.floats(0, 1)] * 3, st.floats(0, 0.3))
def test_a_larger_cup_is_never_flagged_as_less_urgent(first, second, other, half_width):
    smaller, larger = (
        flag_eye(LIMITS, make_measurement(cdr, half_width=half_width), make_measurement(other)).flag
        for cdr in sorted([first, second])
    )
    assert FLAGS.index(larger) <= FLAGS.index(smaller)


def add_photograph(store, cdr=None, status="measured", *, person="", doubt=0.1, **metadata):
    """Store a decided photograph, and return its file's path."""
    seed, metadata = (
        next(_ids),
        {"patient_id": "P1", "eye": "R", "acquisition_date": MAY} | metadata,
    )
    (photograph_id,) = factories.add_photographs(store, 1, first_seed=seed, **metadata)
    cdr_fields = {"cdr": cdr, "cdr_low": cdr and cdr - 0.05, "cdr_high": cdr and cdr + 0.05}
    add_decision(store, photograph_id, status=status, person=person, doubt=doubt, **cdr_fields)
    return f"day/{seed:05}.jpg"


def add_duplicate(store, path):
    with store.write() as connection:
        first = connection.execute(schema.files.select().filter_by(path=path)).one()
        duplicate = {"photograph_id": first.photograph_id, "path_hash": "copy", "path": "copy.jpg"}
        connection.execute(schema.files.insert(), duplicate)


@pytest.fixture
def store(sqlite_url):
    with open_store(sqlite_url) as store:
        policies.activate_policy(store, load_policy().model_copy(update={"flags": LIMITS}))
        yield store


def export_eyes(store, output_directory):
    writer.export_results(store, output_directory, lambda drawings: None)
    if not (output_directory / "eyes.csv").exists():
        return None
    with (output_directory / "eyes.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("reliable_cdr", "uncertain_cdr"), [(0.34, 0.3), (0.3, 0.34)])
def test_most_reliable_photograph_represents_the_eye_regardless_of_its_cdr(
    store, tmp_path, reliable_cdr, uncertain_cdr
):
    add_photograph(store, uncertain_cdr, doubt=0.2)
    best_path = add_photograph(store, reliable_cdr, doubt=0.05)
    add_photograph(store, uncertain_cdr, "review", doubt=0.01)
    add_photograph(store, None, "ungradable", doubt=None)
    add_duplicate(store, best_path)
    add_photograph(store, None, "skipped")
    (row,) = export_eyes(store, tmp_path)
    assert (row["file"], float(row["cdr"]), row["photographs"]) == (best_path, reliable_cdr, "4")


@pytest.mark.parametrize(("larger", "flag"), [(0.76, "above_limit"), (0.4, "borderline")])
def test_disagreeing_photographs_are_reported_and_never_flagged_below_limit(
    store, tmp_path, larger, flag
):
    add_photograph(store, 0.3, doubt=0.01)
    add_photograph(store, larger, doubt=0.2)
    (row,) = export_eyes(store, tmp_path)
    assert (float(row["cdr"]), row["flag"]) == (larger, flag)
    assert f"disagree, with CDRs from 0.30 to {larger:.2f}" in row["flag_reason"]


def test_latest_manual_decision_takes_precedence(store, tmp_path):
    add_photograph(store, 0.3, doubt=0)
    for cdr in (0.4, 0.7):
        add_photograph(store, cdr, person="ana", doubt=None)
    (row,) = export_eyes(store, tmp_path)
    assert (row["cdr"], row["reviewed_by"], row["flag"]) == ("0.7", "ana", "above_limit")


def test_eyes_are_compared_only_within_one_patients_visit(store, tmp_path):
    add_photograph(store, 0.5, study_uid="1.1")
    add_photograph(store, 0.5, acquisition_date=JUNE)
    add_photograph(store, 0.2, eye="L", acquisition_date=JUNE, patient_id="P2")
    add_photograph(store, None, "ungradable", eye="L", acquisition_date=JUNE)
    add_photograph(store, 0.2, eye="L", study_uid="1.2")
    rows = export_eyes(store, tmp_path)
    assert [
        (row["patient_id"], row["date"], row["eye"], row["flag"], row["cdr_asymmetry"])
        for row in rows
    ] == [
        ("P1", "2025-05-01", "R", "above_limit", "0.3"),
        ("P1", "2025-05-01", "L", "below_limit", "-0.3"),
        ("P1", "2025-06-01", "R", "below_limit", ""),
        ("P1", "2025-06-01", "L", "not_assessed", ""),
        ("P2", "2025-06-01", "L", "below_limit", ""),
    ]


def test_photographs_of_unknown_laterality_each_have_a_row(store, tmp_path):
    add_photograph(store, 0.3, eye="", doubt=0.01)
    add_photograph(store, 0.8, eye="")
    rows = export_eyes(store, tmp_path)
    assert [row["flag"] for row in rows] == ["below_limit", "above_limit"]


def test_formula_is_escaped_and_a_table_without_patients_is_deleted(store, tmp_path):
    add_photograph(store, 0.3, patient_id="=1+1")
    (row,) = export_eyes(store, tmp_path)
    assert row["patient_id"] == "'=1+1"
    with store.write() as connection:
        photographs.delete_photographs(connection, 1)
    add_photograph(store, 0.3, patient_id="")
    assert export_eyes(store, tmp_path) is None
