"""Referrals, the lists that follow from them, and the patient's page: by API and in Chromium."""

import csv
import io
import re
from datetime import date, timedelta

import pytest
from playwright.sync_api import expect

from opticdisc.orchestrator.review import referrals
from opticdisc.orchestrator.web import summary_lists
from opticdisc.shared.store import schema
from tests.helpers import factories
from tests.helpers.pages import add_next_case
from tests.helpers.review import add_case, create_grader_client

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def client(sqlite_store):
    return create_grader_client(sqlite_store, "Ada")


def add_visit(store, seed, patient_id, cdr, year=2024, eye="R"):
    """Without `cdr`, the photograph is ungradable."""
    metadata = {"patient_id": patient_id, "eye": eye, "acquisition_date": date(year, 1, 1)}
    status, reason = ("measured", "") if cdr else ("ungradable", "it is blurred")
    return add_case(store, seed, status, cdr=cdr, reason=reason, **metadata)


def build_request(client, patient_id, **fields):
    record = client.get("/api/referral", params={"patient_id": patient_id}).json()
    return {"patient_id": patient_id, "revision": record["revision"], **fields}


def list_values(client, url, *names):
    return [tuple(row[name] for name in names) for row in client.get(url).json()["results"]]


def test_a_repeated_request_is_recorded_once_with_its_author(store):
    add_visit(store, 0, "A/1", 0.8)
    client = create_grader_client(store, "Ada")
    request = build_request(client, "A/1", status="sent", note=" By post ")

    first, second = (client.post("/api/referral", json=request).json() for _ in range(2))

    assert first == second
    assert [(x["status"], x["author"], x["note"]) for x in first["history"]] == [
        ("sent", "Ada", "By post")
    ]
    assert (first["patient"]["action"], first["patient"]["due_for"]) == ("under_care", "outcome")
    assert client.get("/api/patients?referral=sent").json()["results"] == [first["patient"]]
    assert client.get("/api/patients?referral=open").json()["total"] == 0


def test_an_entry_gets_409_after_another_entry_or_an_unseen_photograph(sqlite_store, client):
    add_visit(sqlite_store, 0, "A", 0.6)
    request = build_request(client, "A", status="cleared", reason="other")
    client.post("/api/referral", json=request).raise_for_status()

    assert client.post("/api/referral", json=request | {"note": "x"}).status_code == 409
    add_visit(sqlite_store, 2, "A", 0.8, year=2025)
    response = client.post("/api/referral", json=request)

    assert (response.status_code, "nothing was saved" in response.text) == (409, True)
    assert factories.count_rows(sqlite_store, schema.referral_events) == 1
    assert list_values(client, "/api/patients", "action") == [("refer",)]


def test_an_invalid_request_is_rejected_by_name(sqlite_store, client):
    add_visit(sqlite_store, 0, "A", 0.8)
    request = build_request(client, "A", status="sent")
    for fields, expected_status, expected_text in [
        ({"patient_id": "nobody"}, 404, "No photograph"),
        ({"status": "done"}, 422, "open, sent, closed, cleared"),
        ({"outcome": "normal"}, 422, "status closed"),
        ({"status": "open", "reason": "whim"}, 422, "haemorrhage"),
        ({"note": "x" * 2001}, 422, "note"),
        ({"note": "\0"}, 422, "note"),
        ({"revision": None}, 422, "revision"),
        ({"author": "Eve"}, 422, "author"),
    ]:
        response = client.post("/api/referral", json=request | fields)
        assert (response.status_code, expected_text in response.text) == (expected_status, True)
    for url, expected_text in [
        ("/api/patients?referral=lost", "referral"),
        ("/api/visits?referral=open", "referral"),
        ("/api/visits?day=2024-02-30", "day"),
        ("/api/visits?day=2024-01-01&since=2023-01-01", "either day"),
        ("/api/photographs?patient_id=", "patient_id"),
        ("/photographs.csv?patient_id=+", "patient_id"),
    ]:
        response = client.get(url)
        assert (response.status_code, expected_text in response.text) == (422, True), url
    assert factories.count_rows(sqlite_store, schema.referral_events) == 0


def test_user_text_stays_text_on_every_page(sqlite_store):
    client, patient_id = create_grader_client(sqlite_store, MARKUP), f'é"/{MARKUP}'
    add_visit(sqlite_store, 0, patient_id, 0.8)
    add_visit(sqlite_store, 1, patient_id, None, eye="L")
    request = build_request(client, patient_id, status="open", reason="notch", note=MARKUP)
    client.post("/api/referral", json=request).raise_for_status()

    for path in ("/patient", "/patients", "/overdue", "/retakes", "/visits"):
        text = client.get(path, params={"patient_id": patient_id}).text
        assert (MARKUP in text, "&lt;img src=x" in text) == (False, True), path
    response = client.get("/patient/sheet", params={"patient_id": patient_id})
    assert response.headers["content-disposition"] == (
        "attachment; filename*=UTF-8''sheet-%C3%A9_img_src_x_onerror_alert_1_-2024-01-01.html"
    )


def test_overdue_names_the_step_from_the_day_after_it_was_due(sqlite_store, client, monkeypatch):
    for seed, case in enumerate([("open", 0.8), ("sent", 0.8), ("recall", 0.3), ("blur", None)]):
        add_visit(sqlite_store, seed, *case, year=2020)
    sent = client.post("/api/referral", json=build_request(client, "sent", status="sent")).json()
    due_date = date.fromisoformat(sent["patient"]["next_due"])
    expected = [("open", "referral"), ("blur", "retake"), ("recall", "recall")]

    monkeypatch.setattr(summary_lists, "get_today", lambda: due_date)
    assert list_values(client, "/api/overdue", "patient_id", "due_for") == expected
    monkeypatch.setattr(summary_lists, "get_today", lambda: due_date + timedelta(1))
    assert list_values(client, "/api/overdue?start=3", "patient_id", "due_for") == [
        ("sent", "outcome")
    ]


def test_retakes_and_past_days_are_listed_whatever_the_current_action(store):
    add_visit(store, 0, "A", 0.3, year=2023)
    add_visit(store, 2, "A", 0.8)
    add_visit(store, 1, "A", None, eye="L")
    add_visit(store, 3, "B", None)
    unassigned_id = add_case(store, 4, "measured", cdr=0.9)
    client = create_grader_client(store, "Ada")

    assert list_values(client, "/api/retakes", "patient_id", "action", "retake") == [
        ("A", "refer", "L"),
        ("B", "retake", "R"),
    ]
    causes = re.findall(r'"retake-cause"><a.*?>(.*?)</a>: (.*?)<', client.get("/retakes").text)
    assert causes == [(f"{eye} eye, 2024-01-01", "it is blurred") for eye in ("Left", "Right")]
    assert list_values(client, "/api/visits", "patient_id", "date") == [
        ("A", "2024-01-01"),
        ("B", "2024-01-01"),
        ("A", "2023-01-01"),
    ]
    page = client.get("/visits?day=2023-01-01").text
    assert re.findall(r'class="action (\w+)', page) == ["routine"]
    download_url = re.search(r'"(/visits.csv.*?)"', page)[1].replace("&amp;", "&")
    rows = csv.DictReader(io.StringIO(client.get(download_url).text))
    assert [(row["date"], row["action"]) for row in rows] == [("2023-01-01", "routine")]
    assert client.get("/api/patients").json()["without_patient"] == 1
    assert '"/unassigned">1 photograph has no patient' in client.get("/patients").text
    links = re.findall(r'"card" href="/photographs/(\d+)', client.get("/unassigned").text)
    assert links == [str(unassigned_id)]


def test_a_comparison_takes_only_the_patients_own_photographs(sqlite_store, client):
    own_id, other_id = add_visit(sqlite_store, 0, "A", 0.3), add_visit(sqlite_store, 2, "B", 0.3)
    query = {"patient_id": "A", "reference_id": other_id, "current_id": own_id}

    assert client.get("/api/page/comparison", params=query).status_code == 404


def test_head_is_answered_like_get(client):
    for path in ("/patients", "/api/photographs", "/api/visits"):
        assert client.head(path).status_code == 200, path


def test_a_patient_is_referred_sent_closed_and_compared_in_a_browser(new_page, link, run_store):
    def record(label, **selections):
        page.get_by_label(label, exact=True).check()
        for name, value in selections.items():
            page.locator(f"[name={name}]").select_option(value)
        page.get_by_role("button", name="Record").dblclick()

    patient = {"patient_id": "followed", "eye": "R"}
    ids = [
        add_next_case(run_store, "measured", cdr=cdr, acquisition_date=date(year, 1, 1), **patient)
        for year, cdr in ((2022, 0.30), (2023, 0.31), (2024, 0.32))
    ]
    page = new_page(link.replace("/?", "/patient?patient_id=followed&"), "Ana")
    entries, status = page.locator("#referral-history b"), page.locator("#referral-status")

    page.get_by_label("Note").press_sequentially("fok")
    referrals.record_event(run_store, "followed", referrals.build_event("cleared", "Bo"))
    record("Refer", reason="notch")
    expect(page.locator("#referral-form [role=alert]")).to_contain_text("nothing was saved")
    expect(page.get_by_label("Note")).to_have_value("fok")
    page.get_by_role("button", name="Record").click()
    expect(status).to_contain_text("Open")
    record("Sent")
    expect(status).to_contain_text("Sent")
    record("Closed", outcome="suspect")
    expect(status).to_contain_text("Closed")
    assert entries.all_inner_texts() == [
        "Referral closed: suspect",
        "Referral sent",
        "Referred by a grader: notch",
        "Cleared by a grader",
    ]
    assert page.locator("#referral-history p").all_inner_texts() == ["fok"]

    page.wait_for_load_state()
    page.locator("[name=current_id]").select_option(str(ids[1]))
    page.locator("[name=reference_id]").select_option(str(ids[0]))
    expect(page.locator(".flicker b:visible")).to_have_text("2023-01-01 · CDR 0.31")
    page.locator(".comparison:not([aria-busy]) svg").click()
    expect(page.locator(".flicker b:visible")).to_have_text("2022-01-01 · CDR 0.30")
    assert re.search(r"Baseline 0.30.*Slope \+0.010", page.inner_text("#trend dl"), re.DOTALL)
