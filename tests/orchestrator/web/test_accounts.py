"""Accounts, roles, the audit log and logging out."""

import csv
import re
import sqlite3

import pytest
from fastapi.routing import iter_route_contexts
from playwright.sync_api import expect
from typer.testing import CliRunner

from opticdisc.cli import build_app
from opticdisc.orchestrator.web import credentials, login, session_manager
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import audit_log, database, patients, policies, sessions
from opticdisc.shared.store.audit_log import AuditFilter
from tests.helpers import factories, review
from tests.helpers.review import BEARER_HEADERS, TOKEN, create_client

PASSWORD = "correct horse é"
ROLES = ("viewer", "grader", "admin")
# Written out here, so that widening a grader's permissions fails a test.
GRADER_CHANGES = re.compile(
    r"/api/(referral|files(/clear|/\d+/(retry|dismiss))?|photographs/\d+/(preview|decision|disc)"
    r"|page/photographs/\d+/(draft|hold|release))"
)


@pytest.fixture
def store(sqlite_store, monkeypatch):
    monkeypatch.setattr(credentials, "_SCRYPT_COST", (16, 1, 1))
    return sqlite_store


def run_user_command(store, *arguments, password=PASSWORD):
    result = CliRunner().invoke(
        build_app(),
        ["user", *arguments],
        input=f"{password}\n",
        env={"OPTICDISC_DATABASE_URL": store.url},
        catch_exceptions=False,
    )
    assert result.exit_code == 0, result.output
    return result.output


def create_token_headers(store, name, role):
    run_user_command(store, "add", name, "--role", role)
    return {"Authorization": f"Bearer {run_user_command(store, 'token', name).strip()}"}


def log_in(client, name, password=PASSWORD, **fields):
    data = {"name": name, "password": password, **fields}
    return client.post("/login", data=data, follow_redirects=False)


def list_entries(store, **filters):
    entries = audit_log.iter_entries(store, AuditFilter(**filters))
    return [(x.user_name, x.event, x.patient_id) for x in entries if x.event != "account"]


def test_every_route_enforces_its_role(store):
    client = create_client(store, headers={})
    client.app.delete("/api/added-later", include_in_schema=False)(lambda: None)
    headers = {role: create_token_headers(store, role, role) for role in ROLES}
    calls = {
        (method, re.sub(r"{[^}]+}", "1", route.path))
        for route in iter_route_contexts(client.app.routes)
        for method in route.methods or ()
    } - {("POST", "/login")}
    assert {("GET", "/audit"), ("POST", "/api/files"), ("DELETE", "/api/added-later")} < calls

    for method, path in sorted(calls):
        if path.startswith("/audit"):
            expected_roles = ["admin"]
        elif method in ("GET", "HEAD") or path == "/api/page/logout":
            expected_roles = list(ROLES)
        else:
            expected_roles = ["grader", "admin"] if GRADER_CHANGES.fullmatch(path) else ["admin"]
        statuses = {x: client.request(method, path, headers=headers[x]).status_code for x in ROLES}
        assert [x for x in ROLES if statuses[x] not in (401, 403)] == expected_roles, path
        for shared_headers in ({}, BEARER_HEADERS):
            assert client.request(method, path, headers=shared_headers).status_code == 401, path
    assert ("admin", "change", None) in list_entries(store)


def test_first_account_ends_shared_sessions_and_links(store):
    browser = create_client(store, headers={})
    assert browser.get(f"/?token={TOKEN}").status_code == 200
    browser.post("/api/page/name", json={"person": "Ana"})
    link_key = session_manager.create_link_key(store)

    run_user_command(store, "add", "Ana", "--role", "admin")

    for url in ("/", f"/?token={TOKEN}", f"/?token={link_key}"):
        response = browser.get(url)
        assert (response.status_code, 'name="password"' in response.text) == (401, True)
    run_user_command(store, "disable", "Ana")
    assert browser.get(f"/?token={TOKEN}").status_code == 401


def test_account_signs_with_its_own_name(store):
    photograph_id = review.add_case(store, 0)
    client = create_client(store, create_token_headers(store, "Zoë", "admin") | {"X-Grader": "Ben"})
    assert review.post_action(client, photograph_id).json()["reviewed_by"] == "Zoë"

    del client.headers["Authorization"]
    response = log_in(client, "ZOË", next_url="//elsewhere.test/?status=all")

    assert response.headers["location"] == "/elsewhere.test/?status=all"
    assert client.post("/api/page/name", json={"person": "Ben"}).status_code == 422
    assert client.get("/api/page/name").json() == {"person": "Zoë"}


def test_account_change_applies_to_the_next_request(store):
    client = create_client(store, headers={})
    for command, expected_statuses in [
        (["disable"], (401, 401)),
        (["password"], (401, 200)),
        (["token", "--revoke"], (200, 401)),
        (["token"], (200, 401)),
        (["role", "--role", "grader"], (403, 403)),
    ]:
        name = " ".join(command)
        token_headers = create_token_headers(store, name, "admin")
        log_in(client, name)

        run_user_command(store, *command, name)

        session_status = client.get("/audit").status_code
        client.cookies.clear()
        token_status = client.get("/audit", headers=token_headers).status_code
        assert (session_status, token_status) == expected_statuses, command


def test_login_attempts_are_limited_for_known_and_unknown_names(store, monkeypatch):
    run_user_command(store, "add", "Ana")
    run_user_command(store, "add", "Script", "--no-password")
    client = create_client(store, headers={})
    for name in ("Ana", "nobody"):
        assert [log_in(client, name, "wrong").status_code for _ in range(6)] == [401] * 5 + [429]
    assert log_in(client, " ANA").status_code == 429
    assert log_in(client, "Script", "").status_code == 401

    monkeypatch.setattr(login, "LOGIN_WINDOW_S", -1)

    assert log_in(client, "Ana").status_code == 303
    assert {name for name, *_ in list_entries(store)} == {"Ana", "Script", ""}


def test_user_command_rejects_bad_input_and_stores_no_secret(store):
    token = create_token_headers(store, "Ana", "grader")["Authorization"].split()[1]
    for arguments, password, cause in [
        (["add", "ana"], PASSWORD, "already exists"),
        (["add", "Ben"], "short", "has 5 characters"),
        (["add", "Ben"], "", "no password"),
        (["add", " "], PASSWORD, "printable"),
        (["disable", "Ben"], "", "no account"),
    ]:
        with pytest.raises(OpticDiscError, match=cause):
            run_user_command(store, *arguments, password=password)

    assert re.search(r"Ana +grader +enabled +yes +yes", run_user_command(store, "list"))
    connection = sqlite3.connect(store.path)
    dump = "\n".join(connection.iterdump())
    connection.close()
    assert (PASSWORD in dump, token in dump) == (False, False)


def test_proxy_user_has_the_role_of_their_account(store):
    run_user_command(store, "add", "Ana", "--no-password")
    proxy = create_client(store, user_header="X-User")

    def get_status(name, path):
        return proxy.get(path, headers={"X-User": name}).status_code

    assert (get_status("Ana", "/"), get_status("Ana", "/audit")) == (200, 403)
    assert (get_status("Ben", "/"), get_status("ana", "/")) == (403, 403)


def test_audit_log_keeps_events_but_not_a_forgotten_patient(store, tmp_path):
    photograph_id = review.add_case(store, 0, patient_id="PATIENT-77")
    review.add_case(store, 1, patient_id="OTHER")
    client = create_client(store, create_token_headers(store, "Ana", "admin"))
    revision = patients.get_store_revision(store)
    page_url = f"/photographs/{photograph_id}"
    for url in (page_url, f"{page_url}/detail.jpg", "/patient/sheet?patient_id=PATIENT-77"):
        assert client.get(url).status_code == 200
    client.get("/patient?patient_id=OTHER")
    factories.run_cli_on_store(store, "sheet", "PATIENT-77", "--out", tmp_path / "sheet.html")
    assert patients.get_store_revision(store) == revision
    review.post_action(client, photograph_id)
    client.post(f"/api{page_url}/patient", json={"date": "2020-01-02"})
    factories.run_cli_on_store(store, "referral", "PATIENT-77", "--status", "open")
    system_user = audit_log.get_system_user()
    expected = [("Ana", "view"), ("Ana", "download"), (system_user, "download"), ("Ana", "view")]
    expected += [("Ana", "decision"), ("Ana", "correction"), (system_user, "referral")]
    assert [x[:2] for x in list_entries(store, patient_id="PATIENT-77")] == expected
    page = client.get("/audit?patient=PATIENT-77&user=Ana").text
    assert ("Correction" in page, "OTHER" in page, "<td>Referral" in page) == (True, False, False)
    policies.activate_policy(store, load_policy("paper", Settings().models_dir))
    entries = list_entries(store)

    factories.run_cli_on_store(store, "forget", "--patient", "PATIENT-77", "--yes")
    factories.run_cli_on_store(store, "audit", "--out", tmp_path / "audit.csv")

    text = (tmp_path / "audit.csv").read_text("utf-8")
    rows = [row for row in csv.DictReader(text.splitlines()) if row["event"] != "account"]
    assert text.startswith("time,user,event,patient_id,")
    assert [row["event"] for row in rows] == [*(x[1] for x in entries), "forget"]
    assert rows[-2]["event"] == "policy"
    assert {row["patient_id"] for row in rows} == {"", "OTHER"}
    assert "PATIENT-77" not in text


def test_account_reads_nothing_that_cannot_be_logged(store, monkeypatch):
    def raise_outage(*_, **__):
        raise database.TRANSIENT_DATABASE_ERRORS[0]("INSERT", None, Exception())

    url = f"/photographs/{review.add_case(store, 0, patient_id='PATIENT-77')}"
    client = create_client(store)
    with monkeypatch.context() as patch:
        patch.setattr(audit_log, "add_entry", raise_outage)
        assert client.get(url).status_code == 200
    client.headers.update(create_token_headers(store, "Ana", "viewer"))
    monkeypatch.setattr(audit_log, "add_entry", raise_outage)

    response = client.get(url)

    assert (response.status_code, "PATIENT-77" in response.text) == (503, False)


def test_log_out_all_revokes_the_start_token_even_after_a_restart(store):
    session_manager.register_start_token(store, TOKEN)
    pasted_link = {"token": f"http://localhost/?token={TOKEN}"}
    client = create_client(store, headers={})
    assert client.get("/", params=pasted_link).status_code == 200

    sessions.delete_all_sessions(store)
    session_manager.register_start_token(store, TOKEN)

    assert client.get(f"/?token={TOKEN}").status_code == 401
    assert client.get("/api/photographs", headers=BEARER_HEADERS).status_code == 401


def test_logout_and_expiry_blank_every_tab(new_page, tmp_path):
    def submit_login(page):
        page.get_by_label("Name").fill("Ana")
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        expect(page.locator("body")).to_contain_text("PATIENT-77")

    with database.open_store(database.get_run_store_url(tmp_path)) as store:
        review.add_case(store, 0, patient_id="PATIENT-77")
        with review.serve_review_page(tmp_path) as link:
            url = link.partition("?")[0] + "patients"
            page = new_page(link.replace("/?", "/patients?"))
            expect(page.get_by_text("PATIENT-77")).to_be_visible()
            factories.run_cli_on_store(store, "link", "--log-out-all")
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
            expect(page.get_by_text("PATIENT-77")).to_be_hidden()
            assert page.request.get(link).status == 401

            run_user_command(store, "add", "Ana")
            page.goto(url)
            submit_login(page)
            second_tab = page.context.new_page()
            second_tab.goto(url)
            page.get_by_role("button", name="Log out").click()
            for tab in (page, second_tab):
                expect(tab.get_by_label("Password")).to_be_visible()

            page.goto(url)
            submit_login(page)
            page.wait_for_load_state()
            sessions.delete_all_sessions(store)
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
            expect(page.get_by_label("Password")).to_be_visible()
