"""Merging two patients on the patient page."""

import json

from playwright.sync_api import expect

from tests.helpers import review

TIMEOUT_MS = 120_000


def test_a_likely_merge_is_confirmed_listed_and_undone(run_store, link, new_page):
    header = {
        "patient_name": "Merged^Person",
        "dicom_json": json.dumps({"PatientBirthDate": "19610203"}),
    }
    old_id = review.add_case(run_store, 77001, "measured", patient_id="<b>old", **header)
    review.add_case(run_store, 77002, "measured", patient_id="kept", **header)
    page = new_page(link.replace("/?", "/patient?patient_id=kept&"), "Ana")

    page.get_by_role("button", name="Merge into this patient").click()
    expect(page.locator("#merge-question")).to_contain_text("File <b>old (", timeout=TIMEOUT_MS)
    page.get_by_role("button", name="Cancel").click()
    assert review.get_current_result(run_store, old_id).patient_id == "<b>old"

    page.locator("#likely-merges a").click()
    page.locator("#likely-merges a", has_text="kept").wait_for()
    page.get_by_label("Merge this patient into").fill("kept")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Confirm").click()
    history = page.locator("#merge-history")
    expect(history).to_contain_text("Ana merged <b>old into kept", timeout=TIMEOUT_MS)
    assert review.get_current_result(run_store, old_id).patient_id == "kept"

    page.get_by_role("button", name="Undo").click()
    page.get_by_role("button", name="Confirm").click()
    expect(history).to_contain_text("Ana undid it", timeout=TIMEOUT_MS)
    assert review.get_current_result(run_store, old_id).patient_id == "<b>old"
