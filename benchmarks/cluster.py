"""Options and servers shared by the benchmarks of the service."""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from opticdisc.shared.broker.app import publish_jobs
from opticdisc.shared.store import job_queue
from opticdisc.shared.store.schema import current_decisions
from tests.helpers.deployment import Deployment
from tests.helpers.photographs import make_jpeg
from tests.helpers.servers import LOOPBACK, Postgres, Redis


def create_parser(description, *, photographs):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--photographs", type=int, default=photographs)
    parser.add_argument("--images", type=Path, help="a directory of JPEGs; default: the CC0 retina")
    return parser


def load_source_jpegs(options, size_px=1400):
    if options.images:
        return [path.read_bytes() for path in sorted(options.images.rglob("*.jpg"))[:50]]
    return [make_jpeg(seed, size_px) for seed in range(20)]


@contextmanager
def start_cluster(host=LOOPBACK):
    """Yield a `Deployment` with no process started, its Redis and its PostgreSQL."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Redis(host) as redis,
        Postgres(host, durable=True) as postgres,
        Deployment(directory, postgres.create_database(), redis.url) as service,
    ):
        yield service, redis, postgres


def time_pending_jobs(service, batch_size=16):
    """Publish all ready jobs, and return the seconds until none is pending."""
    with service.store.read() as connection:
        steps = job_queue.list_ready_jobs(connection)
    started_s = time.monotonic()
    publish_jobs(service.app, steps, batch_size)
    service.wait_until_idle(timeout_s=3600)
    elapsed_s = time.monotonic() - started_s
    segmented_count = service.count_rows(current_decisions, current_decisions.c.method.is_not(None))
    assert segmented_count >= 0.9 * service.count_rows(current_decisions), (
        "under 90% of the photographs were segmented"
    )
    return elapsed_s
