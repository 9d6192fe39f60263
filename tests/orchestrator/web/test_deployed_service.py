"""The page as a hospital runs it: on Redis and PostgreSQL, behind nginx, with a PACS."""

import httpx
import pytest
from playwright.sync_api import expect

from opticdisc.shared.domain import geometry
from tests.helpers import dicom_files, dicom_peers, photographs, review
from tests.helpers.deployment import Deployment
from tests.helpers.firefox import Firefox
from tests.helpers.nginx import Nginx
from tests.helpers.pages import (
    add_next_case,
    open_photograph,
    save_decision,
    stretch_contour,
    to_screen_xy,
    wait_for_photograph,
)
from tests.helpers.review import get_current_result
from tests.helpers.servers import find_free_port, wait_until

PASSWORDS = {"ana": "first-password", "ben": "second-password"}
ENTER = "\ue007"


def test_two_graders_behind_nginx_share_the_list_and_reach_the_pacs(
    tmp_path, postgres_url, broker_url, program, new_page
):
    program("nginx"), program("dcmconv")
    port = find_free_port()
    with (
        Deployment(tmp_path, postgres_url, broker_url) as service,
        dicom_peers.StoreScp(tmp_path / "pacs") as pacs,
        Nginx(port, review.TOKEN, PASSWORDS) as nginx,
    ):
        store = service.store
        service.start("worker", "--concurrency", 1)
        pacs_arguments = [
            "--send-to",
            f"PACS@127.0.0.1:{pacs.port}",
            "--metrics-port",
            find_free_port(),
        ]
        service.start("orchestrate", *pacs_arguments)
        environment = service.environment | {"OPTICDISC_WEB_TOKEN": review.TOKEN}
        proxy_arguments = ("--user-header", "X-Forwarded-User")
        with (
            review.serve_review_page(*proxy_arguments, environment=environment, port=port) as link,
            httpx.Client(base_url=nginx.url, trust_env=False, timeout=90) as client,
        ):
            assert review.TOKEN not in link
            assert client.get("/").status_code == client.get(link).status_code == 401
            response = client.post(
                "/api/files?wait_s=60",
                files={"file": ("a.dcm", dicom_files.make_jpeg_dicom())},
                auth=("ana", PASSWORDS["ana"]),
            )
            uploaded_id = response.json()["result"]["photograph_id"]
            first, second = (
                add_next_case(store, doubt=doubt, patient_id="DAY") for doubt in (0.9, 0.8)
            )
            ana, ben = (
                new_page(
                    f"{nginx.url}/next?patient=DAY",
                    http_credentials={"username": name, "password": password},
                )
                for name, password in PASSWORDS.items()
            )
            wait_for_photograph(ana, first), wait_for_photograph(ben, second)
            save_decision(ben)
            expect(ben.locator("#at-end")).to_contain_text("1 is open on another grader's screen")

            # Ana navigates away, which releases her lock immediately.
            open_photograph(ana, uploaded_id)
            expect(ben.locator("#at-end")).not_to_contain_text("another grader")
            ben.get_by_role("link", name="Start reviewing").click()
            wait_for_photograph(ben, first)

            ana.keyboard.press("p")
            ana.mouse.click(*to_screen_xy(ana, "#whole", photographs.get_disc_xy_px(0)))
            expect(ana.locator("#history p")).to_have_count(3)
            ana.locator("body.ready").wait_for()
            stretch_contour(ana, "d"), stretch_contour(ana, "c")
            save_decision(ana)

        graded = get_current_result(store, uploaded_id)
        assert (graded.person, get_current_result(store, second).person) == ("ana", "ben")
        wait_until(
            lambda: pytest.approx(graded.cdr, abs=1e-3) in list_reported_cdrs(pacs),
            description="the PACS's report",
        )


def list_reported_cdrs(pacs):
    try:
        return [
            dicom_peers.get_reported_cdr(report) for report in pacs.read_received_datasets("SR")
        ]
    except Exception:  # A file that is still being written.
        return []


def test_a_grader_drags_reloads_and_saves_in_firefox(program, run_store, link):
    program("firefox-esr")
    before = get_current_result(run_store, photograph_id := add_next_case(run_store))
    url = link.replace("/?", f"/photographs/{photograph_id}?patient=nobody&")
    x_px, y_px = before.cup[before.cup[:, 1].argmin()].tolist()
    is_idle_script = "$('body.ready #reading:not([aria-busy]) #unsaved:not([hidden])')"
    with Firefox() as firefox:
        firefox.send_command("WebDriver:Navigate", url=url)
        firefox.wait_for_expression("$('body.ready')")
        firefox.type_text("c")
        endpoints = (
            firefox.evaluate_script(
                f"new DOMPoint({x_px}, {y}).matrixTransform($('#enlarged').getScreenCTM()).toJSON()"
            )
            for y in (y_px, y_px - 6)
        )
        firefox.drag_pointer(*((point["x"], point["y"]) for point in endpoints))
        drawn_cdr = firefox.wait_for_expression(f"{is_idle_script} && $('#cdr').textContent")

        firefox.send_command("WebDriver:Refresh")
        assert (
            firefox.wait_for_expression(f"{is_idle_script} && $('#cdr').textContent") == drawn_cdr
        )
        firefox.type_text("a")
        firefox.wait_for_expression("$('#ask-name[open]')")
        firefox.type_text(f"Fox{ENTER}")
        toast = firefox.wait_for_expression("location.hash === '#end' && $('#toast').textContent")
        firefox.type_text("b")
        assert "Fox" in firefox.wait_for_expression("$('#decided-by').textContent")

    after = get_current_result(run_store, photograph_id)
    assert f"CDR {drawn_cdr}" in toast
    growth_px = geometry.get_height_px(after.cup) - geometry.get_height_px(before.cup)
    assert growth_px == pytest.approx(6, abs=0.6)
