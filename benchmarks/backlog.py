"""Measures a live photograph's latency, and the size of the backlog, during a bulk import.

    python -m benchmarks.backlog --photographs 100000 --seconds 60

The import is started with `opticdisc submit` and sampled for `--seconds` once it has filled the
backlog. The files take 4 GB of temporary space.
"""

import statistics
import time

from benchmarks.cluster import create_parser, load_source_jpegs, start_cluster
from opticdisc.orchestrator.service.status import read_status
from opticdisc.shared.store import job_queue, schema
from tests.helpers.photographs import generate_copies
from tests.helpers.servers import wait_until

_FIRST_LIVE_INDEX = 10**9


def measure_latency_s(service, source_jpegs, index):
    started_s = time.monotonic()
    (photograph_id,) = service.ingest_files(
        generate_copies(source_jpegs, 1, _FIRST_LIVE_INDEX + index)
    )
    is_decided = schema.current_decisions.c.photograph_id == photograph_id
    wait_until(
        lambda: service.count_rows(schema.current_decisions, is_decided),
        timeout_s=3600,
        interval_s=0.02,
    )
    return time.monotonic() - started_s


def main():
    parser = create_parser(__doc__, photographs=100_000)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    source_jpegs = load_source_jpegs(options, size_px=512)
    with start_cluster() as (service, redis, _), redis.create_client() as client:
        directory = service.directory / "archive"
        directory.mkdir()
        for name, data in generate_copies(source_jpegs, options.photographs):
            (directory / name).write_bytes(data)
        service.start("orchestrate")
        service.start("worker")
        service.wait_for_workers(1)
        idle_s = [measure_latency_s(service, source_jpegs, index) for index in range(12)]

        submit_process = service.start("submit", directory, "--backlog")
        full_backlog_count = 0.9 * service.settings.backlog_limit_photographs
        wait_until(
            lambda: (
                job_queue.get_backlog(service.store).photograph_count >= full_backlog_count
                or submit_process.poll() is not None
            ),
            timeout_s=3600,
            interval_s=1,
        )
        busy_s, samples = [], []
        deadline_s = time.monotonic() + options.seconds
        while time.monotonic() < deadline_s:
            busy_s.append(measure_latency_s(service, source_jpegs, len(idle_s) + len(busy_s)))
            status = read_status(service.store, service.settings)
            message_count = sum(queue.messages for queue in status.queues.values())
            samples.append(
                (
                    status.counts["pending"],
                    message_count,
                    job_queue.get_backlog(service.store).size_bytes,
                )
            )
            time.sleep(1)
        redis_mb = client.info("memory")["used_memory_peak"] / 1e6
        republish_count = service.read_log().count("sent steps that were in no queue")
    pending_count, message_count, backlog_bytes = map(max, zip(*samples, strict=True))
    print(f"live photograph, idle workers: median {statistics.median(idle_s):.2f} s")
    print(
        f"during the import: median {statistics.median(busy_s):.2f} s, maximum {max(busy_s):.2f} s"
    )
    print(f"at most {pending_count} photographs pending, holding {backlog_bytes / 1e6:.0f} MB")
    print(f"at most {message_count} messages and {redis_mb:.1f} MB in Redis")
    print(f"the reconciler republished a queued job {republish_count} times")


if __name__ == "__main__":
    main()
