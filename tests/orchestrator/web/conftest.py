"""One Chromium, and one `opticdisc web` on a run directory, shared by the browser tests."""

import re

import pytest

from opticdisc.shared.store.database import get_run_store_url, open_store
from tests.helpers import review
from tests.helpers.pages import wait_for_photograph


@pytest.fixture(scope="package")
def browser(program):
    program("chromium")
    with review.launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="package")
def run_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="package")
def run_store(run_directory):
    with open_store(get_run_store_url(run_directory)) as store:
        yield store


@pytest.fixture(scope="package")
def link(run_store, run_directory):
    with review.serve_review_page(run_directory) as url:
        yield url


@pytest.fixture
def sqlite_store(sqlite_url):
    with open_store(sqlite_url) as store:
        yield store


@pytest.fixture
def new_page(browser):
    """Every page must run without an error, a dialog, or a request that leaves this machine."""
    errors, contexts = [], []

    def open_url(url, grader=None, **options):
        contexts.append(browser.new_context(viewport={"width": 1400, "height": 860}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
        page.on(
            "console",
            lambda message: "Security Policy" in message.text and errors.append(message.text),
        )
        local_prefixes = ("http://127.0.0.1:", "file:")
        page.on(
            "request",
            lambda request: request.url.startswith(local_prefixes) or errors.append(request.url),
        )
        if grader:
            # This logs the browser in, and loads no page.
            origin, token = re.match(r"(http://[^/]+).*(token=.*)", url).groups()
            page.request.get(f"{origin}/api/page/name?{token}")
            page.request.post(f"{origin}/api/page/name", data={"person": grader})
        page.goto(url)
        return page

    yield open_url
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture
def open_photograph(new_page, link):
    """`open_photograph(7, "Ana")` opens that photograph in a new browser context, as Ana."""

    def open_page(photograph_id, grader="Ana", query="patient=nobody"):
        page = new_page(link.replace("/?", f"/photographs/{photograph_id}?{query}&"), grader)
        wait_for_photograph(page, photograph_id)
        return page

    return open_page
