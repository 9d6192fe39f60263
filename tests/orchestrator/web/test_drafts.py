"""In Chromium: drafts and decisions survive failures, and the page reports their state."""

import re

import pytest
from playwright.sync_api import expect

from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.store import decisions, policies, result_reader, sessions
from opticdisc.shared.store.database import get_run_store_url, open_store
from tests.helpers import local, pages, review
from tests.helpers.pages import (
    add_next_case,
    save_decision,
    stretch_contour,
    wait_for_cdr,
    wait_for_photograph,
)
from tests.helpers.review import get_current_result
from tests.helpers.servers import find_free_port, wait_until


@pytest.fixture
def store(run_store):
    return run_store


def list_graders(store, photograph_id):
    with store.read() as connection:
        return [
            decision.person
            for decision in result_reader.list_history(connection, photograph_id)
            if decision.person
        ]


def test_a_draft_survives_navigation_a_conflict_and_a_wrong_key(open_photograph, store):
    left, right = (add_next_case(store, patient_id="DRAFT", eye=eye) for eye in "LR")
    page = open_photograph(right)
    drawn_cdr = stretch_contour(page, "c")

    def assert_draft_restored():
        expect(page.locator("#saving")).to_contain_text("Your unsaved drawing is back")
        page.locator("body.ready").wait_for()
        assert wait_for_cdr(page) == drawn_cdr

    page.keyboard.press("e")
    wait_for_photograph(page, left)
    page.keyboard.press("e")
    assert_draft_restored()
    page.keyboard.press("z")
    assert wait_for_cdr(page) == drawn_cdr
    larger_cdr = stretch_contour(page, "c", press_count=3)
    for key, expected_cdr in (("z", drawn_cdr), ("Shift+Z", larger_cdr), ("z", drawn_cdr)):
        for _ in range(3):
            page.keyboard.press(key)
        assert wait_for_cdr(page) == expected_cdr
    assert larger_cdr > drawn_cdr
    review.post_action(review.create_grader_client(store, "Ben"), right)
    page.keyboard.press("a")
    expect(page.locator("#toast")).to_contain_text("Ben decided on it")
    assert_draft_restored()
    page.keyboard.press("u")
    page.wait_for_url(re.compile("#end"))
    page.keyboard.press("b")
    expect(page.locator("#saving")).to_contain_text("Your unsaved drawing is back")
    page.locator("body.ready").wait_for()
    page.locator("#reading:not([aria-busy])").wait_for()
    save_decision(page)

    assert f"{get_current_result(store, right).cdr:.2f}" == drawn_cdr
    assert list_graders(store, right) == ["Ben", "Ana", "Ana"]
    assert "Your drafts" not in review.create_grader_client(store, "Ana").get("/").text


def test_a_draft_survives_escape_in_another_tab_and_a_name_change(open_photograph, store):
    page = open_photograph(photograph_id := add_next_case(store))
    with page.expect_response("**/draft"):
        drawn_cdr = stretch_contour(page, "c", press_count=1)
    with page.context.new_page() as second_tab:
        second_tab.goto(page.url)
        expect(second_tab.locator("#saving")).to_contain_text("Your unsaved drawing is back")
        with second_tab.expect_response("**/draft") as response, page.expect_response("**/draft"):
            second_tab.keyboard.press("Escape")
        assert response.value.ok

    def has_draft(owner):
        with store.read() as connection:
            key = sessions.DraftKey(photograph_id, owner, is_sampled=False)
            return sessions.get_draft(connection, key) is not None

    wait_until(lambda: has_draft("Ana"), description="the first tab's draft")
    page.get_by_label("Grading as").fill("Ana Ruiz")
    with page.expect_response(lambda x: x.request.method == "POST" and x.url.endswith("/name")):
        page.keyboard.press("Enter")
    page.reload()

    expect(page.locator("#saving")).to_contain_text("Your unsaved drawing is back")
    assert wait_for_cdr(page) == drawn_cdr
    assert has_draft("Ana")
    page.locator("body.ready").wait_for()
    save_decision(page)
    with store.write() as connection:
        sessions.delete_draft(connection, sessions.DraftKey(photograph_id, "Ana", is_sampled=False))


def test_nothing_is_saved_or_left_while_the_server_is_unreachable(open_photograph, store):
    page = open_photograph(photograph_id := add_next_case(store))
    page.route("**/api/**", lambda route: route.abort())
    stretch_contour(page, "c", press_count=1)
    expect(page.locator("#consequence")).to_contain_text("does not answer")
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/name")):
        page.keyboard.press("n")
    page.keyboard.press("a")
    expect(page.locator("#saving")).to_contain_text("once the CDR is shown")

    page.unroute("**/api/**")

    expect(page.locator("#cdr")).to_have_text(re.compile(r"0\.\d\d"))
    expect(page.locator("#consequence")).not_to_contain_text("does not answer")
    assert not list_graders(store, photograph_id)
    save_decision(page)


def test_a_restart_preserves_the_session_and_the_draft(new_page, tmp_path):
    port = find_free_port()
    with open_store(get_run_store_url(tmp_path)) as store:
        photograph_id = add_next_case(store)
        with review.serve_review_page(tmp_path, port=port) as link:
            page = pages.open_photograph(new_page(link), photograph_id)
            initial_cdr = wait_for_cdr(page)
        stretch_contour(page, "c")
        expect(page.locator("#connection")).to_contain_text("does not answer")

        with review.serve_review_page(tmp_path, port=port):
            pages.open_photograph(page, photograph_id)
            assert (drawn_cdr := wait_for_cdr(page)) > initial_cdr
            new_link = local.run_cli("link", tmp_path, "--log-out-all")
            page.keyboard.press("a")
            page.get_by_label("Token or link").fill(new_link.strip())
            page.keyboard.press("Enter")
            expect(page.locator("#ask-login")).to_be_hidden()
            page.get_by_role("dialog").get_by_label("Your name").fill("Ana")
            save_decision(page)
            expect(page.get_by_label("Grading as")).to_have_value("Ana")
    (row,) = local.read_results_csv(tmp_path)
    assert (row["reviewed_by"], float(row["cdr"])) == (
        "Ana",
        pytest.approx(float(drawn_cdr), abs=0.006),
    )


def test_a_save_whose_response_is_lost_is_retried_and_stored_once(open_photograph, store):
    page = open_photograph(photograph_id := add_next_case(store))
    page.route("**/decision", lambda route: (route.fetch(), route.abort()), times=1)
    page.keyboard.press("a")
    expect(page.locator("#saving")).to_contain_text("not known whether this was saved")

    save_decision(page)

    expect(page.locator("#toast")).to_contain_text("Saved the last one")
    assert list_graders(store, photograph_id) == ["Ana"]


def test_an_earlier_decision_is_viewed_and_restored(open_photograph, store):
    page = open_photograph(photograph_id := add_next_case(store))
    drawn_cdr = stretch_contour(page, "c")
    save_decision(page)
    review.post_action(
        review.create_grader_client(store, "Ben"), photograph_id, status="ungradable"
    )
    pages.open_photograph(page, photograph_id)

    # Names of every length, so that one fills the last line of its entry.
    assert page.locator("#history p").first.evaluate("""(entry) => {
        const [name, marker] = ["bdi", "b"].map((tag) => entry.querySelector(tag));
        return Array.from({length: 40}).every(() => {
            name.textContent += "n";
            return marker.getBoundingClientRect().bottom <= entry.getBoundingClientRect().bottom;
        });
    }""")
    page.locator("#history p", has_text="a drawn cup").get_by_role("link").click()
    expect(page.locator("#primary")).to_contain_text("Restore")
    page.locator("body.ready").wait_for()
    assert (wait_for_cdr(page), get_current_result(store, photograph_id).cdr) == (drawn_cdr, None)
    page.keyboard.press("a")

    expect(page.locator("#history p").first).to_contain_text(re.compile(f"Restored.*{drawn_cdr}"))


def test_nothing_is_decided_without_the_image_or_by_an_accidental_arrow_key(open_photograph, store):
    page = open_photograph(ungradable := add_next_case(store, "ungradable"))
    page.route("**/detail.jpg", lambda route: route.abort())
    page.reload()
    page.keyboard.press("a")
    expect(page.locator("#saving")).to_contain_text("picture has not loaded")
    assert not list_graders(store, ungradable)

    page.locator("body.ready").wait_for()
    for key in ("p", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#saving")).to_contain_text("Click the disc")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#primary")).to_contain_text("Measure here")
    for key in ("a", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#primary")).to_contain_text("Confirm ungradable")
    save_decision(page)

    assert (get_current_result(store, ungradable).status, list_graders(store, ungradable)) == (
        "ungradable",
        ["Ana"],
    )


def test_the_page_previews_the_flag_after_accepting(open_photograph, store):
    policies.activate_policy(store, parse_policy("flags = {cdr_limit = 0.9, asymmetry_limit = 1}"))
    page = open_photograph(add_next_case(store, cdr=0.2))
    expect(page.locator("#flag")).to_contain_text("Not assessed")
    expect(page.locator("#consequence")).to_contain_text("Accepting makes it “Below limit”")
    save_decision(page)
    expect(page.locator("#toast")).to_contain_text("CDR 0.20, below limit")


def test_blind_grading_needs_new_contours_and_hides_the_automatic_result(open_photograph, store):
    photograph_id = add_next_case(store, "measured", cdr=0.4321, patient_id="BLIND")
    page = open_photograph(photograph_id, query="status=sample")
    assert not re.search(r"(?<!\d)0\.43|BLIND|data-method|doubt|Measured", page.content())
    stretch_contour(page, "d")

    page.keyboard.press("a")
    expect(page.locator("#saving")).to_contain_text("Fit the cup first")
    drawn_cdr = stretch_contour(page, "c")
    with page.expect_navigation():
        page.keyboard.press("a")

    assert f"{get_current_result(store, photograph_id).cdr:.2f}" == drawn_cdr
    with store.read() as connection:
        assert decisions.get_sampled_photograph_ids(connection) == {photograph_id}
    expect(page.locator("body")).to_contain_text("1 outlined. 15 are enough")
    for name, is_warned in (("Ana", False), ("Ben", True)):
        client = review.create_grader_client(store, name)
        text = client.get(f"/photographs/{photograph_id}?status=sample").text
        assert ("Ana</bdi> has already graded" in text) == is_warned
