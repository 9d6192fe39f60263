"""Authentication, sessions, and the checks of host, origin and body size."""

import re
import socket

import pytest

from opticdisc.orchestrator.templates.rendering import NOTICE
from opticdisc.orchestrator.web import auth, session_manager
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import database
from opticdisc.shared.store.database import get_run_store_url, open_store
from tests.helpers import factories, local, review
from tests.helpers.review import BEARER_HEADERS, TOKEN, create_client

PROXY = {"user_header": "X-Forwarded-User", "hosts": ("eyes.hospital.test",)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with open_store(get_run_store_url(tmp_path_factory.mktemp("auth"))) as store:
        review.add_case(store, 0, patient_id="PATIENT-77")
        yield store


def test_every_route_requires_authentication(store):
    anonymous_client = create_client(store, headers={})
    calls = [
        (method, re.sub(r"{\w+}", "1", path))
        for path, methods in anonymous_client.app.openapi()["paths"].items()
        for method in methods
    ]
    pages = ["/", "/next", "/docs", "/openapi.json", "/photographs/1", "/photographs/1/detail.jpg"]
    pages += ["/api/page/name", "/api/page/stamp", "/api/page/comparison", "/unassigned"]
    for method, path in calls + [("get", page) for page in pages]:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            response = anonymous_client.request(method, path, headers=headers)
            assert (response.status_code, "PATIENT-77" in response.text) == (401, False), path
    assert len(calls) == 19


def test_login_link_creates_a_session_and_redirects_without_the_token(store):
    browser = create_client(store, headers={})
    assert browser.get("/?token=wrong").status_code == 401

    response = browser.get(f"/?status=all&token={TOKEN}")

    assert str(response.url) == "http://localhost/?status=all"
    assert "PATIENT-77" in response.text
    cookie = response.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert TOKEN not in cookie


def test_session_survives_a_restart_until_expiry_or_logout(store, monkeypatch):
    def log_in():
        browser = create_client(store, headers={}, is_persistent=True)
        assert "Max-Age=" in browser.get(f"/?token={TOKEN}").history[0].headers["set-cookie"]
        return {"Cookie": "=".join(*browser.cookies.items())}

    def get_status_code(cookie, **overrides):
        return (
            create_client(store, cookie, **{"is_persistent": True} | overrides)
            .get("/docs")
            .status_code
        )

    first, second = log_in(), log_in()
    assert (get_status_code(first), get_status_code(first, token="another-lasting-token")) == (
        200,
        401,
    )
    create_client(store, first, is_persistent=True).post("/api/page/logout")
    assert (get_status_code(first), get_status_code(second)) == (401, 200)
    monkeypatch.setattr(session_manager, "SESSION_TTL_S", -1)
    assert get_status_code(log_in()) == 401


def test_link_command_creates_a_link_and_can_end_all_sessions(store):
    with pytest.raises(OpticDiscError, match="has not been started"):
        factories.run_cli_on_store(store, "link")
    browser = create_client(store, headers={})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        database.set_property(store, database.WEB_ADDRESS, address)
        assert "PATIENT-77" in browser.get(factories.run_cli_on_store(store, "link").strip()).text
    with pytest.raises(OpticDiscError, match=f"Nothing answers at {address}"):
        factories.run_cli_on_store(store, "link")

    factories.run_cli_on_store(store, "link", "--log-out-all")
    assert "Your login has ended" in browser.get(address).text


def test_link_accepts_a_plus_in_its_token(store):
    token = "sixteen+or+more/characters=="
    assert create_client(store, headers={}, token=token).get(f"/?token={token}").status_code == 200


def test_no_decision_is_attributed_to_the_servers_account(store):
    browser, photograph_id = create_client(store, headers={}), review.add_case(store, 2)
    browser.get(f"/?token={TOKEN}")
    assert review.post_action(browser, photograph_id).status_code == 428
    assert review.post_action(create_client(store), photograph_id).json()["reviewed_by"] == "API"


def test_login_never_redirects_to_another_host(store):
    address = f"http://localhost//elsewhere.test/?token={TOKEN}"
    response = create_client(store, headers={}).get(address, follow_redirects=False)
    assert response.headers["location"] == "/elsewhere.test/"


def test_every_page_has_the_notice_and_forbids_caching_and_framing(store):
    responses = [
        create_client(store).get(path)
        for path in ("/", "/photographs/1", "/docs", "/photographs/9")
    ]
    for response in [*responses, create_client(store, headers={}).get("/")]:
        assert NOTICE in response.text
        assert response.headers["cache-control"] == "no-store"
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        assert not re.search(r"""(src|href)=["'](https?:)?//""", response.text)


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://localhost:9"},
        {"Origin": "http://elsewhere.test"},
        {"Origin": "http://localhost:9"},
        {"Origin": "null"},
    ],
)
def test_cross_origin_request_can_neither_decide_nor_embed_an_image(store, headers):
    cross_origin_client = create_client(store, headers=BEARER_HEADERS | headers)
    body = {"decision_id": review.get_current_result(store, 1).decision_id}
    assert cross_origin_client.post("/api/photographs/1/decision", json=body).status_code == 403
    assert cross_origin_client.get("/photographs/1/detail.jpg").status_code == 403
    assert not review.get_current_result(store, 1).person


def test_a_link_from_another_site_opens_the_page(store):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert create_client(store).get("/photographs/1", headers=link).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("127.0.0.1:8000", 200),
        ("[::1]:8000", 200),
        ("EYES.hospital.test", 200),
        ("elsewhere.test", 400),
        ("localhost.elsewhere.test", 400),
        ("[", 400),
    ],
)
def test_only_known_host_names_are_served(store, host, status):
    client = create_client(store, hosts=PROXY["hosts"])
    assert client.get("/api/photographs", headers={"Host": host}).status_code == status


def test_proxy_names_the_user_and_authenticates_with_the_token(store):
    photograph_id = review.add_case(store, 1)
    user = {"X-Forwarded-User": "Zoë".encode()}
    for headers in (user, BEARER_HEADERS):
        assert create_client(store, headers, **PROXY).get(f"/?token={TOKEN}").status_code == 401

    proxy = create_client(store, BEARER_HEADERS | user | {auth.GRADER_HEADER: "other"}, **PROXY)

    assert review.post_action(proxy, photograph_id).json()["reviewed_by"] == "Zoë"


def test_oversized_body_is_rejected_with_the_limit(store, monkeypatch):
    monkeypatch.setattr(auth, "MAX_UPLOAD_BYTES", 2**20)
    client = create_client(store)
    upload = client.post("/api/files", files={"file": ("big.jpg", bytes(2**21))})
    assert (upload.status_code, "1 MB" in upload.text) == (413, True)
    assert client.post("/api/photographs/1/decision", content=bytes(2**19)).status_code == 413
    assert client.post("/api/files", content=iter([b"of unknown length"])).status_code == 411
    assert all(file.path != "big.jpg" for file in local.list_file_results(store))


@pytest.mark.parametrize(
    ("token", "arguments", "cause"),
    [
        ("short", [], "too easy to guess"),
        ("", ["--user-header", "X-User"], "Set OPTICDISC_WEB_TOKEN"),
        ("", ["no-such-folder"], "holds no opticdisc.db"),
    ],
)
def test_web_command_rejects_an_unsafe_or_invalid_configuration(
    monkeypatch, token, arguments, cause
):
    monkeypatch.setenv("OPTICDISC_WEB_TOKEN", token)
    with pytest.raises(OpticDiscError, match=cause):
        local.run_cli("web", *arguments)
