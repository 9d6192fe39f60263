"""Finds the throughput limit of the store and the broker, with image processing stubbed out.

    python -m benchmarks.saturation --photographs 3000

Every message, read and write is real, at its real size, and so is fusion. `--photographs` is for
32 processes; it scales with their number. If the machine's cores saturate first, a server's limit
is derived from its CPU time per photograph.
"""

import psutil

from benchmarks.cluster import create_parser, load_source_jpegs, start_cluster, time_pending_jobs
from benchmarks.meter import get_cpu_s
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.store import schema
from tests.helpers.photographs import generate_copies


def measure_throughput(process_count, source_jpegs, count, sleep_s):
    with start_cluster() as (service, redis, postgres):
        worker = service.start(
            "worker",
            "--concurrency",
            process_count,
            faults="stub_image_processing",
            SLEEP_S=str(sleep_s),
        )
        service.wait_for_workers(1)
        # Warm-up: each process very likely computes each step once.
        service.ingest_files(generate_copies(source_jpegs, 6 * process_count, count), batch_size=1)
        service.wait_until_idle(timeout_s=600)
        initial_postgres_cpu_s = get_cpu_s(postgres.process.pid)
        service.ingest_files(generate_copies(source_jpegs, count), publish=False)
        components = (worker, postgres.process, redis.process)
        initial_cpu_s = (
            get_cpu_s(worker.pid),
            initial_postgres_cpu_s,
            get_cpu_s(redis.process.pid),
        )
        psutil.cpu_percent()
        rate = count / time_pending_jobs(service)
        cpu_percent = psutil.cpu_percent()
        costs_ms = [
            (get_cpu_s(component.pid) - start_s) / count * 1000
            for component, start_s in zip(components, initial_cpu_s, strict=True)
        ]
        if (
            service.count_rows(
                schema.current_decisions, schema.current_decisions.c.method.is_not(None)
            )
            < count
        ):
            raise SystemExit("Some photographs skipped their steps, so the rate is invalid.")
    ideal_rate = process_count / (sleep_s * (1 + len(METHODS)))
    print(f"{process_count:>9}{rate:>10.0f}{ideal_rate:>8.0f}{cpu_percent:>8.0f}%", end="")
    print("".join(f"{cost_ms:>12.2f}" for cost_ms in costs_ms), flush=True)


def main():
    parser = create_parser(__doc__, photographs=3000)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4, 8, 16, 32])
    parser.add_argument("--sleep-ms", type=float, default=8, help="for prepare and each method")
    options = parser.parse_args()
    source_jpegs = load_source_jpegs(options)
    print(f"{'':36}{'ms of CPU per photograph':>36}")
    print("processes  a second   ideal  machine     workers  PostgreSQL       Redis")
    for process_count in options.processes:
        count = max(64, options.photographs * process_count // 32)
        measure_throughput(process_count, source_jpegs, count, options.sleep_ms / 1000)


if __name__ == "__main__":
    main()
