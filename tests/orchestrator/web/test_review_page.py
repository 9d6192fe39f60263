"""The whole review in headless Chromium, against `opticdisc web` on a run directory."""

import base64
import re
from datetime import date

import numpy as np
import pytest
from playwright.sync_api import expect

from opticdisc.orchestrator.export import report
from opticdisc.orchestrator.templates.rendering import NOTICE
from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.domain import geometry
from opticdisc.shared.store import policies, schema
from opticdisc.shared.store.database import get_run_store_url, open_store
from tests.helpers import local, photographs
from tests.helpers.pages import (
    add_next_case,
    save_decision,
    to_screen_xy,
    wait_for_cdr,
    wait_for_photograph,
)
from tests.helpers.review import get_current_result

MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture
def store(run_store):
    return run_store


def test_a_grader_reviews_the_list_with_one_key_per_photograph(new_page, link, store):
    # With limits that no outline reaches, taking another method's disc changes no flag.
    policies.activate_policy(store, parse_policy("flags = {cdr_limit = 1, asymmetry_limit = 1}"))
    ids = [
        add_next_case(store, doubt=doubt, patient_id="MORNING") for doubt in (0.6, 0.9, 0.7, 0.8)
    ]
    skipped, accepted, rejected, chosen = ids
    page = new_page(link)
    page.get_by_label("Grading as").fill("Dr Ana")
    page.get_by_role("searchbox").fill("MORNING")
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile("MORNING"))
    expect(page.locator(".card .disc")).to_have_count(4)

    page.keyboard.press("Enter")
    for photograph_id, key in ((accepted, "a"), (chosen, "2"), (rejected, "u"), (skipped, "n")):
        wait_for_photograph(page, photograph_id)
        expect(page.locator("#reason")).to_have_text("The outline is in doubt.")
        page.keyboard.press(key)
    page.wait_for_url(re.compile("#end"))

    expect(page.locator("#tabs a", has_text="To do")).to_have_text("To do 1")
    expect(page.locator("#at-end")).to_be_visible()
    assert [
        (get_current_result(store, id_).status, get_current_result(store, id_).person)
        for id_ in ids
    ] == [
        ("review", ""),
        ("measured", "Dr Ana"),
        ("ungradable", "Dr Ana"),
        ("measured", "Dr Ana"),
    ]
    assert get_current_result(store, chosen).method == "eht"
    page.keyboard.press("b")
    wait_for_photograph(page, skipped)


def test_the_cdr_follows_a_drag_and_is_the_one_that_is_stored(open_photograph, store):
    before = get_current_result(store, photograph_id := add_next_case(store))
    page = open_photograph(photograph_id)
    top_xy_px = before.cup[before.cup[:, 1].argmin()]
    displayed_cdrs = [wait_for_cdr(page)]

    page.keyboard.press("c")
    page.mouse.move(*to_screen_xy(page, "#enlarged", top_xy_px))
    page.mouse.down()
    for rise_px in (3, 6):
        page.mouse.move(*to_screen_xy(page, "#enlarged", top_xy_px - [0, rise_px]), steps=3)
        displayed_cdrs.append(wait_for_cdr(page))
    page.mouse.up()
    # The disc contour is dragged outwards at the bottom, between two handles.
    drag_start_xy_px = before.disc[20]
    page.mouse.move(*to_screen_xy(page, "#enlarged", drag_start_xy_px))
    page.mouse.down()
    page.mouse.move(*to_screen_xy(page, "#enlarged", drag_start_xy_px + np.array([2, 8])), steps=3)
    page.mouse.up()
    displayed_cdrs.append(wait_for_cdr(page))
    save_decision(page)

    after = get_current_result(store, photograph_id)
    assert (
        displayed_cdrs[0]
        < displayed_cdrs[1]
        < displayed_cdrs[2]
        > displayed_cdrs[3]
        == f"{after.cdr:.2f}"
    )
    growth_px = geometry.get_height_px(after.cup) - geometry.get_height_px(before.cup)
    assert growth_px == pytest.approx(6, abs=0.3)
    assert (after.method, after.cup_source) == ("person", "person")


def test_contours_are_toggled_resized_and_reset_by_keyboard(open_photograph, store):
    page = open_photograph(photograph_id := add_next_case(store))
    initial_cdr, badge = wait_for_cdr(page), page.locator(".candidate[data-method=asm] .badge")
    expect(page.locator(".method")).to_have_count(4)

    page.keyboard.press("Shift+Digit1")
    expect(badge).to_be_hidden()
    page.keyboard.press("1")
    expect(badge).to_be_visible()
    page.keyboard.press("c")
    for _ in range(6):
        page.keyboard.press("Shift+ArrowUp")
    assert wait_for_cdr(page) != initial_cdr
    page.keyboard.press("Escape")

    assert wait_for_cdr(page) == initial_cdr
    expect(page.locator("#unsaved")).to_be_hidden()
    assert not get_current_result(store, photograph_id).person


def test_a_dropped_photograph_is_measured_and_remeasured_at_a_manual_disc_location(
    new_page, link, store
):
    page = new_page(link, "Nurse")
    script = """([name, base64]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt())], name));
        return transfer;
    }"""
    file = [f"{MARKUP}.jpg", base64.b64encode(photographs.make_jpeg(100)).decode()]
    page.dispatch_event("body", "drop", {"dataTransfer": page.evaluate_handle(script, file)})
    expect(page.locator("#uploads li")).to_contain_text(re.compile(r"CDR 0\.\d\d"))
    page.get_by_role("link", name=file[0], exact=True).click()
    photograph_id = local.list_file_results(store)[-1].result.photograph_id
    wait_for_photograph(page, photograph_id)

    page.get_by_text("Say whose it is", exact=True).click()
    page.locator("#whose").get_by_label("Patient id").fill("DROPPED")
    page.get_by_role("button", name="Save these").click()
    expect(page.locator(".patient h1")).to_have_text("DROPPED")
    page.locator("body.ready").wait_for()
    x_px, y_px = photographs.get_disc_xy_px(100)

    page.keyboard.press("p")
    page.mouse.click(*to_screen_xy(page, "#whole", (x_px, y_px)))

    expect(page.locator("#history p")).to_have_count(3)
    with store.read() as connection:
        query = schema.photographs.select().filter_by(id=photograph_id)
        stored = connection.execute(query).one()
    assert (stored.seed_x_px, stored.seed_y_px) == pytest.approx((x_px, y_px), abs=1.5)


def test_a_dropped_directory_is_measured_recursively(new_page, link, store, tmp_path):
    (tmp_path / "clinic" / "monday").mkdir(parents=True)
    (tmp_path / "clinic" / "a.jpg").write_bytes(photographs.make_jpeg(101))
    (tmp_path / "clinic" / "monday" / "b.jpg").write_bytes(photographs.make_jpeg(102))
    (tmp_path / "clinic" / "empty.jpg").touch()
    page = new_page(link.replace("/?", "/?patient=FOLDER&"))
    page.get_by_role("button", name="Add photographs").click()
    page.get_by_label("Patient id").fill("FOLDER")
    # A script cannot create a directory entry, so the drag is sent through CDP.
    cdp_session = page.context.new_cdp_session(page)
    drag_data = {"items": [], "files": [str(tmp_path / "clinic")], "dragOperationsMask": 1}

    for kind in ("dragEnter", "dragOver", "drop"):
        cdp_session.send(
            "Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 300, "data": drag_data}
        )

    rows = page.locator("#uploads li")
    measured = re.compile(r"CDR 0\.\d\d · FOLDER")
    expect(rows).to_contain_text(["Failed", measured, measured])
    # The worklist updates without a reload, and the patient id is cleared for the next upload.
    expect(page.locator(".card")).to_have_count(3)
    expect(page.get_by_label("Patient id")).to_be_empty()
    page.reload()
    expect(page.locator("#upload-totals")).to_contain_text("3 files: 1 failed")
    rows.get_by_role("button", name="Dismiss").click()
    expect(rows).to_have_count(2)
    patient_paths = [
        file.path for file in local.list_file_results(store) if file.result.patient_id == "FOLDER"
    ]
    assert sorted(patient_paths) == ["clinic/a.jpg", "clinic/monday/b.jpg"]


def test_a_file_that_was_not_sent_is_listed_and_sent_again(new_page, link):
    page = new_page(link)
    text_file = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"some words"}
    page.route(
        "**/api/files",
        lambda route: route.abort() if route.request.method == "POST" else route.continue_(),
    )
    page.locator("#files").set_input_files([text_file])
    expect(page.locator("#uploads li")).to_contain_text("Not sent")

    page.unroute("**/api/files")
    page.get_by_role("button", name="Retry").click()

    expect(page.locator("#upload-totals")).to_have_text("1 file: 1 skipped.")


def test_the_page_shows_the_other_eye_and_visits_and_escapes_markup(open_photograph, link, store):
    patient = {"patient_id": MARKUP, "patient_name": f"{MARKUP}^X"}
    add_next_case(
        store, "measured", cdr=0.41, eye="R", acquisition_date=date(2023, 1, 5), **patient
    )
    left = add_next_case(
        store, "measured", cdr=0.33, eye="L", acquisition_date=date(2025, 1, 5), **patient
    )
    right = add_next_case(store, cdr=0.72, eye="R", acquisition_date=date(2025, 1, 5), **patient)
    page = open_photograph(right)

    expect(page.locator(".patient h1")).to_have_text(f"{MARKUP} X")
    expect(page.locator("#visits td")).to_have_text(
        ["2025-01-05", "0.72 review", "0.33", "2023-01-05", "0.41", "\N{EN DASH}"]
    )
    expect(page.locator("#visits .series.R rect")).to_have_count(2)
    page.keyboard.press("e")
    wait_for_photograph(page, left)
    page.goto(link + "&status=all&patient=onerror")
    expect(page.locator(".card").first).to_contain_text(MARKUP)

    page.set_viewport_size({"width": 768, "height": 1024})
    page.goto(link.replace("/?", "/eyes?"))
    reason_box = page.locator("#list td:last-child:not(:empty)").first.bounding_box()
    assert reason_box["x"] + reason_box["width"] <= 768
    page.goto(link.replace("/?", "/patients?capacity=5&"))
    page.get_by_label("or refer at a CDR of").fill("0.65")
    page.keyboard.press("Enter")
    expect(page.locator("#trial")).to_contain_text("At a limit of 0.65")


def test_the_report_opens_from_disk_sorted_by_error_probability(new_page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_GALLERY_FILES", 3)
    with open_store(get_run_store_url(tmp_path)) as store:
        for status, doubt, cdr in (("measured", 0.01, 0.3), ("measured", 0.2, 0.8)):
            add_next_case(store, status, doubt=doubt, cdr=cdr)
        add_next_case(store, doubt=0.1, cdr=0.85)
        worst = add_next_case(
            store, doubt=0.7, cdr=0.94, patient_id=MARKUP, acquisition_date=date(2025, 3, 4)
        )
        with store.write() as connection:
            renamed = schema.files.update().filter_by(photograph_id=worst)
            connection.execute(renamed.values(path=f"100% #1/{MARKUP}.jpg"))
    local.run_cli("export", "--out", tmp_path)

    page = new_page((tmp_path / "report.html").as_uri())

    expect(page.locator(".card .cdr")).to_have_text(["0.94", "0.80", "0.85"])
    expect(page.locator(".card").first).to_contain_text(f"100% #1/{MARKUP}.jpg")
    expect(page.locator("#histogram .bar")).to_have_count(4)
    expect(page.locator("#histogram")).to_contain_text("2 measured. Hatched: 2 awaiting review")
    for part in ("doubt 70%", "2025-03-04", "Above limit"):
        expect(page.locator(".card").first).to_contain_text(part)
    expect(page.locator("body")).to_contain_text(NOTICE)
    page.wait_for_function("document.querySelector('.card img').naturalWidth > 0")
    page.get_by_label("Order").select_option(label="Largest CDR first")
    expect(page.locator(".card .cdr")).to_have_text(["0.94", "0.85", "0.80"])
    page.get_by_label("Find").fill("onerror")
    expect(page.locator(".card")).to_have_count(1)
    page.goto(page.url + "?elsewhere")
    page.go_back()
    expect(page.get_by_label("Find")).to_have_value("onerror")
    expect(page.locator(".card")).to_have_count(1)
