"""The JSON API: submitting, and the worklist's order and filters."""

import mimetypes
import re
from datetime import date

import pytest

from opticdisc.orchestrator.web import worklist
from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import policies
from opticdisc.shared.store import worklist as worklist_store
from opticdisc.shared.store.database import open_store
from tests.helpers import dicom_files, local, photographs, review
from tests.helpers.review import add_case, create_client


def submit_file(client, data, name="a.jpg", **form):
    return client.post("/api/files", files={"file": (name, data)}, data=form)


def list_ids(client, **query):
    """Follow `next` to the end, and return each result's photograph id, or its file's name."""
    ids, after = [], ""
    while after is not None:
        page = client.get("/api/photographs", params=query | {"after": after}).json()
        ids += [result["photograph_id"] or result["file"] for result in page["results"]]
        after = page["next"]
    return ids


def test_an_upload_result_matches_the_export(sqlite_store, tmp_path):
    client = create_client(sqlite_store)
    response = submit_file(
        client, photographs.make_jpeg(), patient_id="P1", eye="L", date="2025-02-03"
    )
    result = client.get(f"/api/files/{response.json()['file_id']}").json()["result"]

    local.run_cli("export", "--out", tmp_path)

    (row,) = local.read_results_csv(tmp_path)
    assert (response.status_code, row["patient_id"], row["date"]) == (202, "P1", "2025-02-03")
    for name in ("file", "status", "eye", "date", "cdr", "cdr_low", "disc_x_px", "method"):
        assert str(result[name]) == row[name] != ""


def test_the_same_upload_is_one_photograph_unless_the_patient_differs(sqlite_store):
    client = create_client(sqlite_store)
    for patient_id in ("P1", "P1", "P2"):
        submit_file(client, photographs.make_jpeg(), patient_id=patient_id)
    assert [file.result.patient_id for file in local.list_file_results(sqlite_store)] == [
        "P1",
        "P2",
    ]


@pytest.mark.parametrize(
    ("data", "form", "status", "cause"),
    [
        (lambda: b"", {}, "failed", "empty"),
        (lambda: b"some words", {}, "skipped", "not an image"),
        (dicom_files.make_jpeg_dicom, {"patient_id": "another"}, "failed", "another patient"),
    ],
)
def test_an_invalid_upload_gets_a_row_with_its_reason(sqlite_store, data, form, status, cause):
    client = create_client(sqlite_store)
    result = submit_file(client, data(), **form).json()["result"]
    assert (result["status"], result["flag"], result["cdr"]) == (status, "not_assessed", None)
    assert cause in result["reason"]
    assert "a.jpg" in client.get(f"/?status={status}").text


def test_uploads_are_rejected_while_the_backlog_is_full(sqlite_store):
    local.ingest_contents(sqlite_store, photographs.make_jpeg())
    client = create_client(sqlite_store, settings=Settings(backlog_limit_bytes=1000))
    assert submit_file(client, photographs.make_jpeg(1)).status_code == 503


def test_the_list_is_sorted_by_error_probability_filtered_and_paginated(store, monkeypatch):
    policies.activate_policy(
        store, parse_policy("flags = {cdr_limit = 0.6, asymmetry_limit = 0.2}")
    )
    visit = {"patient_id": "P1", "acquisition_date": date(2025, 5, 1)}
    right = add_case(store, 0, "measured", doubt=0.2, cdr=0.5, eye="R", **visit)
    left = add_case(store, 1, "measured", doubt=1e-7, cdr=0.2, eye="L", **visit)
    tied = [add_case(store, seed, doubt=0.4, cdr=0.6, patient_id="P10") for seed in (2, 3)]
    worst = add_case(store, 4, doubt=0.9, cdr=0.9, patient_name="Ö'Neil^100%")
    ungradable = add_case(store, 5, "ungradable", acquisition_date=date(2025, 5, 2))
    _, pending = local.ingest_contents(store, b"", photographs.make_jpeg())
    client = create_client(store)
    in_review = [worst, *tied[::-1]]
    undated = [*in_review, "0", pending.photograph_id]

    assert list_ids(client, limit=1) == [
        *in_review,
        ungradable,
        "0",
        pending.photograph_id,
        right,
        left,
    ]
    assert list_ids(client, status="open") == [*in_review, ungradable]
    for match_threshold in (1, 100):
        monkeypatch.setattr(worklist_store, "_MAX_PREFETCHED_MATCHES", match_threshold)
        assert list_ids(client, since="2025-05-01", until="2025-05-01") == [right, left]
        assert list_ids(client, since="2025-05-03") == undated
        assert list_ids(client, since="20250501", until="20250501") == [right, left]
        assert list_ids(client, patient_id="P1") == [right, left]
        assert list_ids(client, patient_id="P") == []
        assert list_ids(client, patient="P1") == [right, left]
        assert list_ids(client, patient="p1") == [*tied[::-1], right, left]
        assert list_ids(client, patient="100% ö'neil") == list_ids(client, patient="%") == [worst]
        assert list_ids(client, patient="day/00005.JPG") == [ungradable]

    # Simulate a rare flag in a large archive.
    monkeypatch.setattr(worklist, "_FLAG_CHUNK_SIZE", 2)
    monkeypatch.setattr(worklist, "_FLAG_SEARCH_TIMEOUT_S", 0)
    assert list_ids(client, flag="above_limit") == [worst, right]
    assert list_ids(client, flag="borderline", limit=1) == tied[::-1]
    assert list_ids(client, flag="not_assessed") == [ungradable, "0", pending.photograph_id]
    assert client.get("/next?status=all&flag=below_limit").url.path == f"/photographs/{left}"

    review.post_action(client, ungradable, status="ungradable")
    review.post_action(client, worst)
    assert list_ids(client, status="open") == tied[::-1]
    assert list_ids(client, status="decided", limit=1) == [worst, ungradable]
    for photograph_id in (right, worst, ungradable, pending.photograph_id):
        assert client.get(f"/photographs/{photograph_id}").status_code == 200


@pytest.mark.parametrize(
    "query",
    [
        *("status=x", "flag=x", "since=3/4/25", "after=1", "limit=0", "patient=%00"),
        *("until=9999-12-31", "since=0025-03-04", "since=2025-02-30", "since=0"),
        *("patientid=P1", "patient=P1&patient=P2"),
    ],
)
def test_an_invalid_filter_is_rejected_by_name(sqlite_store, query):
    response = create_client(sqlite_store).get(f"/api/photographs?{query}")
    assert response.status_code == 422
    assert response.json()["detail"].startswith(query.partition("=")[0])


def get_tab_counts(client, query):
    """Return the number on each tab of the worklist, and the name of the active tab."""
    tabs = re.findall(r'">([A-Z][a-z ]+) <small>(\S+)</small>', text := client.get(query).text)
    return dict(tabs), re.search(r'aria-current="page">([\w ]+) <', text)[1]


def test_counts_apply_the_filters_and_a_filter_searches_all_statuses(store, monkeypatch):
    policies.activate_policy(
        store, parse_policy("flags = {cdr_limit = 0.6, asymmetry_limit = 0.2}")
    )
    for seed, (status, cdr) in enumerate([("review", 0.9), ("measured", 0.9), ("measured", 0.2)]):
        add_case(store, seed, status, cdr=cdr, patient_id="10" if seed else "110")
    client = create_client(store)
    submit_file(client, b"", "215_10.jpg", patient_id="215")
    expected_counts = {"To do": "1", "Review": "1", "Measured": "1", "Graded": "0", "All": "2"}

    assert get_tab_counts(client, "/")[0]["All"] == "4"
    assert get_tab_counts(client, "/?flag=above_limit") == (expected_counts, "All")
    assert get_tab_counts(client, "/?flag=above_limit&status=open") == (expected_counts, "To do")
    assert get_tab_counts(client, "/?patient=10")[0]["All"] == "2"
    assert list_ids(client, patient="215") == ["215_10.jpg"]
    monkeypatch.setattr(worklist, "_FLAG_CHUNK_SIZE", 2)
    assert get_tab_counts(client, "/?flag=above_limit")[0]["All"] == "2+"
    assert get_tab_counts(client, "/?flag=above_limit&thorough")[0]["All"] == "2"


def test_the_api_reference_has_an_example_required_fields_limits_and_status_codes(sqlite_store):
    text = create_client(sqlite_store).get("/docs").text
    for part in ("curl -H", '<code>file</code> <b class="small">required', "at most 500", ">409<"):
        assert part in text
    assert "opticdisc user token NAME</code> prints yours" in text
    assert "api/photographs/${PHOTOGRAPH_ID:?}/decision" in text


def test_a_store_outage_returns_503_until_it_ends(postgres_url, postgres_server):
    with open_store(postgres_url) as store:
        client = create_client(store)
        postgres_server.stop()
        try:
            assert client.get("/").status_code == 503
        finally:
            postgres_server.start()
        assert client.get("/").status_code == 200


def test_the_script_media_type_overrides_the_system_setting(sqlite_store):
    mimetypes.add_type("text/plain", ".js")

    response = create_client(sqlite_store).get("/static/common.js")

    assert response.headers["content-type"].startswith("text/javascript")
