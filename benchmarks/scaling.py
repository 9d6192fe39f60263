"""Compares the throughput of two worker processes with that of one. Needs an idle machine.

    python -m benchmarks.scaling --photographs 500

The two configurations are interleaved, and the median ratio of the rounds is printed.
"""

import statistics

from benchmarks.cluster import create_parser, load_source_jpegs, start_cluster, time_pending_jobs
from benchmarks.meter import get_cpu_s
from tests.helpers.photographs import generate_copies

_WARM_UP_COUNT = 16


def measure_throughput(process_count, source_jpegs, count):
    with start_cluster() as (service, redis, postgres):
        worker = service.start("worker", "--concurrency", process_count)
        service.wait_for_workers(1)
        service.ingest_files(
            generate_copies(source_jpegs, _WARM_UP_COUNT * process_count, count), batch_size=1
        )
        service.wait_until_idle()
        service.ingest_files(generate_copies(source_jpegs, count), publish=False)
        components = {"workers": worker, "PostgreSQL": postgres.process, "Redis": redis.process}
        initial_cpu_s = {name: get_cpu_s(process.pid) for name, process in components.items()}
        rate = count / time_pending_jobs(service)
        costs = (
            f"{name} {(get_cpu_s(process.pid) - initial_cpu_s[name]) / count * 1000:.1f}"
            for name, process in components.items()
        )
        print(
            f"{process_count} processes: {rate:5.1f} a second; ms of CPU each: {', '.join(costs)}"
        )
    return rate


def main():
    parser = create_parser(__doc__, photographs=500)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    source_jpegs, ratios = load_source_jpegs(options), []
    for _ in range(options.rounds):
        single_rate, parallel_rate = (
            measure_throughput(count, source_jpegs, options.photographs)
            for count in (1, options.processes)
        )
        ratios.append(parallel_rate / single_rate)
    print(
        f"{options.processes} processes do {statistics.median(ratios):.2f} times the work of one "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
