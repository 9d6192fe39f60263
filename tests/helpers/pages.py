"""A grader's actions on the review page, in Chromium."""

import re
from itertools import count

from playwright.sync_api import expect

from tests.helpers import review

expect.set_options(timeout=120_000)
_seeds = count()


def add_next_case(store, *arguments, **columns):
    return review.add_case(store, next(_seeds), *arguments, **columns)


def wait_for_photograph(page, photograph_id):
    page.wait_for_url(re.compile(rf"/photographs/{photograph_id}\b"))
    page.locator("body.ready").wait_for()


def open_photograph(page, photograph_id, query="patient=nobody"):
    """Open a photograph. The default `query` selects an empty worklist."""
    origin = re.match(r"http://[^/]+", page.url)[0]
    page.goto(f"{origin}/photographs/{photograph_id}?{query}")
    wait_for_photograph(page, photograph_id)
    return page


def to_screen_xy(page, svg, xy_px):
    script = "(svg, p) => new DOMPoint(...p).matrixTransform(svg.getScreenCTM()).toJSON()"
    point = page.locator(svg).evaluate(script, list(map(float, xy_px)))
    return point["x"], point["y"]


def wait_for_cdr(page):
    page.locator("#reading:not([aria-busy])").wait_for()
    return page.locator("#cdr").inner_text()


def stretch_contour(page, key, press_count=6):
    """Increase the height of the disc (`key` d) or the cup (c), and return the CDR."""
    if page.locator(f"[data-key={key}]").get_attribute("aria-pressed") != "true":
        page.keyboard.press(key)
    for _ in range(press_count):
        page.keyboard.press("Shift+ArrowUp")
    return wait_for_cdr(page)


def save_decision(page):
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile("#end"))
