"""The review page for tests and benchmarks: in this process, as a real server, and in Chromium."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

from fastapi.testclient import TestClient

from opticdisc.orchestrator.web.app_context import AppContext
from opticdisc.orchestrator.web.auth import AuthConfig
from opticdisc.orchestrator.web.server import create_app
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import decisions, result_reader, schema
from tests.helpers import factories, local
from tests.helpers.servers import find_free_port, find_program

TOKEN = "a-token-for-the-tests-alone"
BEARER_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


def create_client(store, headers=BEARER_HEADERS, settings=None, **auth_options):
    """Return a test client whose app runs ready jobs before it responds."""
    context = AppContext(
        store, settings or Settings(), lambda steps: steps and local.run_pending_jobs(store)
    )
    app = create_app(context, AuthConfig(**{"token": TOKEN} | auth_options))
    return TestClient(app, base_url="http://localhost", headers=headers)


def create_grader_client(store, name):
    return create_client(store, BEARER_HEADERS | {"X-Grader": name})


def get_current_result(store, photograph_id):
    with store.read() as connection:
        return result_reader.get_results(connection, [photograph_id])[photograph_id]


def add_case(store, seed, status="review", *, doubt=0.5, cdr=None, reason=None, **columns):
    """Add a photograph whose decision does not depend on the shipped policy; return its id."""
    (photograph_id,) = factories.add_photographs(store, 1, first_seed=seed, **columns)
    measurements = {"doubt": doubt} if status in ("measured", "review") else {}
    with store.write() as connection:
        query = schema.decisions.select().where(schema.decisions.c.photograph_id == photograph_id)
        fused = connection.execute(query).one()
        if measurements:
            cdr = fused.cdr if cdr is None else cdr
            measurements |= {"cdr": cdr, "cdr_low": cdr - 0.05, "cdr_high": cdr + 0.05}
            measurements |= {"method": fused.method, "confidence": fused.confidence}
        decision = PhotographResult(
            photograph_id=photograph_id,
            status=status,
            reason=reason or {"measured": ""}.get(status, "the outline is in doubt"),
            policy_id=fused.policy_id,
            evidence_id=fused.evidence_id,
            **measurements,
        )
        decisions.replace_decision(connection, decision, expected_id=fused.id)
    return photograph_id


def post_action(client, photograph_id, action="decision", **body):
    """POST `action` with the photograph's current decision id."""
    url = f"/api/photographs/{photograph_id}"
    precondition = {"decision_id": client.get(url).json()["decision_id"]}
    return client.post(f"{url}/{action}", json=precondition | body)


@contextmanager
def serve_review_page(*arguments, environment=None, port=None):
    """Run `opticdisc web`, and yield the link that it prints. The server stops on exit."""
    command = [
        sys.executable,
        "-m",
        "opticdisc",
        "web",
        *arguments,
        "--port",
        port or find_free_port(),
    ]
    with subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()
    assert process.returncode == 0


@contextmanager
def launch_chromium():
    # Imported here: most users of this module need no browser.
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = find_program("chromium")
        with playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS) as browser:
            yield browser
