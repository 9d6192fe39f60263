"""Times the review page on a large store, and report.html in Chromium.

    python -m benchmarks.review --photographs 100000 --report 10000

Each figure is the wall time of real HTTP requests to `opticdisc web`, from the first byte sent to
the last received. The baseline is a static file through the same server.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from html import unescape
from pathlib import Path

import httpx
import psutil
import sqlalchemy as sa

from benchmarks import filling
from opticdisc.orchestrator.export import writer
from opticdisc.orchestrator.screening.flags import FLAGS
from opticdisc.shared.store import schema
from opticdisc.shared.store.database import get_run_store_url, open_store
from tests.helpers import photographs, review
from tests.helpers.servers import Postgres, Redis

_TARGET_MS = 150
_HEADER_BYTES = 1000


def fill_store(store, count, with_previews):
    filling.seed_store(store)
    filling.fill_store(store, count - filling.TEMPLATE_COUNT, with_previews=with_previews)
    # As wide as the rows of DICOM files are.
    name = "Name^" + sa.cast(schema.photographs.c.id // 4, sa.Text)
    update = schema.photographs.update().values(patient_name=name, dicom_json="x" * _HEADER_BYTES)
    with store.read() as connection:
        connection.execute(update)
        postgresql_statements = ["VACUUM FULL photographs", "VACUUM ANALYZE"]
        for statement in (
            ["PRAGMA wal_checkpoint(TRUNCATE)"] if store.is_sqlite else postgresql_statements
        ):
            connection.exec_driver_sql(statement)


def measure_times_ms(action, repeats):
    action()
    durations_ms = []
    for _ in range(repeats):
        started_s = time.perf_counter()
        action()
        durations_ms.append(1000 * (time.perf_counter() - started_s))
    return durations_ms


class Grader:
    """Accepts one photograph after another, with every request that the browser would make."""

    def __init__(self, client):
        self.client = client
        self.page = client.get("/next?status=all")

    def accept_and_load_next(self):
        body = {"decision_id": int(re.search(r'"decisionId": (\d+)', self.page.text)[1])}
        self.client.post(f"/api{self.page.url.path}/decision", json=body).raise_for_status()
        next_url = unescape(re.search(r'href="(/next[^"]*)"', self.page.text)[1])
        self.page = self.client.get(next_url).raise_for_status()
        # The copies may have no previews, so request those of a template.
        for view in ("detail", "preview"):
            self.client.get(f"/photographs/1/{view}.jpg").raise_for_status()


def time_pages(url, broker_url, repeats):
    date = (datetime.now(UTC) - timedelta(days=200)).date()
    pages = {
        "floor: a static file": "/static/icon.svg",
        "worklist": "/",
        "worklist, every status": "/?status=all",
        **{f"  flag {flag}": f"/?status=all&flag={flag}" for flag in FLAGS},
        "  one day": f"/?status=all&since={date}&until={date}",
        "  200 days": f"/?status=all&since={date}",
        "  a patient's id": "/?status=all&patient=P0000100",
        "  part of a name": "/?status=all&patient=name+123",
        "  a name that nobody has": "/?status=all&patient=nobody",
        "the sample": "/?status=sample",
        "API list of 100": "/api/photographs",
        "next photograph": "/next?status=all",
    }
    environment = os.environ | {
        "OPTICDISC_DATABASE_URL": url,
        "OPTICDISC_BROKER_URL": broker_url,
        "OPTICDISC_WEB_TOKEN": review.TOKEN,
    }
    options = {
        "headers": review.BEARER_HEADERS,
        "follow_redirects": True,
        "trust_env": False,
        "timeout": 60,
    }
    with (
        review.serve_review_page(environment=environment) as link,
        httpx.Client(base_url=link, **options) as client,
    ):
        times_by_page = {
            name: measure_times_ms(lambda path=path: client.get(path).raise_for_status(), repeats)
            for name, path in pages.items()
        }
        times_by_page["accept, next and its pictures"] = measure_times_ms(
            Grader(client).accept_and_load_next, repeats
        )
    print(f"{'':32}{'median ms':>10}{'worst ms':>10}{f'of {_TARGET_MS} ms':>11}")
    for name, durations_ms in times_by_page.items():
        median_ms = statistics.median(durations_ms)
        print(f"{name:32}{median_ms:10.0f}{max(durations_ms):10.0f}{median_ms / _TARGET_MS:11.2f}")


def time_report(output_directory, count):
    output_directory.mkdir()
    sample = output_directory / "sample.jpg"
    sample.write_bytes(photographs.make_jpeg(size_px=384))

    def link_overlays(drawings):
        for drawing in drawings:
            drawing.overlay.parent.mkdir(parents=True, exist_ok=True)
            if not drawing.overlay.exists():
                drawing.overlay.hardlink_to(sample)

    with open_store(get_run_store_url(output_directory)) as store:
        fill_store(store, count, with_previews=False)
        writer.export_results(store, output_directory, link_overlays)
    path = output_directory / "report.html"
    wait_for_paint_script = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
    with review.launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(300_000)
        # The first page includes the start-up of a renderer.
        page.goto(sample.as_uri())
        set_filter_script = "([name, value]) => { form[name].value = value; filter(); }"
        actions = {
            "open from disk": lambda: page.goto(path.as_uri()),
            "sort by CDR": lambda: page.evaluate(set_filter_script, ["order", "-1"]),
            "find a patient": lambda: page.evaluate(set_filter_script, ["text", "P0000100"]),
        }
        print(f"\nreport.html, {count:,} photographs, {path.stat().st_size / 2**20:.1f} MB")
        print(f"{'':32}{'wall ms':>10}{'CPU ms':>10}")
        for name, action in actions.items():
            started_s, initial_cpu_s = time.perf_counter(), get_browser_cpu_s()
            action()
            page.evaluate(wait_for_paint_script)
            wall_s, cpu_s = time.perf_counter() - started_s, get_browser_cpu_s() - initial_cpu_s
            print(f"{name:32}{1000 * wall_s:10.0f}{1000 * cpu_s:10.0f}")


def get_browser_cpu_s():
    children = psutil.Process().children(recursive=True)
    return sum(sum(child.cpu_times()[:4]) for child in children if "chrom" in child.name())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photographs", type=int, default=100_000)
    parser.add_argument("--report", type=int, default=10_000, help="photographs; 0 skips it")
    parser.add_argument("--stores", nargs="*", default=["sqlite", "postgresql"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument(
        "--pictures",
        action="store_true",
        dest="with_previews",
        help="60 KB more for each photograph",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Redis() as redis, Postgres() as postgres:
        for dialect in options.stores:
            url = (
                get_run_store_url(Path(directory))
                if dialect == "sqlite"
                else postgres.create_database()
            )
            with open_store(url) as store:
                fill_store(store, options.photographs, options.with_previews)
            print(f"\n{dialect}, {options.photographs:,} photographs")
            time_pages(url, redis.url, options.repeats)
        if options.report:
            time_report(Path(directory, "report"), options.report)


if __name__ == "__main__":
    main()
