"""Measures a worker's memory and the store's size over many photographs.

    python -m benchmarks.growth --photographs 10000

It fails if a process exceeds 300 MB, or grows by 5 MB after the first fifth of the run, or if a
photograph takes more than 200 KB of store, excluding retained original files.
"""

import sys
from pathlib import Path

import psutil
import sqlalchemy as sa

from benchmarks.cluster import create_parser, load_source_jpegs, start_cluster
from opticdisc.shared.store import schema
from tests.helpers.deployment import list_pool_processes
from tests.helpers.photographs import generate_copies

_MB = 1e6
_REPORT_COUNT = 10
_BATCH_SIZE = 100


def get_store_size_bytes(service):
    """Exclude the table of temporary originals, and so its reusable free space."""
    sizes = [
        sa.func.pg_total_relation_size(sa.literal_column(f"'{name}'"))
        for name in schema.metadata.tables
        if name != schema.originals.name
    ]
    return sum(service.fetch_rows(sa.select(*sizes))[0])


def main():
    options = create_parser(__doc__, photographs=10_000).parse_args()
    source_jpegs, processed_count, history_mb = load_source_jpegs(options), 0, []
    with start_cluster() as (service, _, _):
        worker = service.start("worker", "--concurrency=1")
        service.wait_for_workers(1)
        processes = [psutil.Process(worker.pid), *list_pool_processes(worker)]
        empty_bytes = get_store_size_bytes(service)
        print("photographs  parent MB  pool MB  (resident, shared pages included)")
        for report_number in range(1, _REPORT_COUNT + 1):
            while count := min(
                _BATCH_SIZE, options.photographs * report_number // _REPORT_COUNT - processed_count
            ):
                service.ingest_files(generate_copies(source_jpegs, count, processed_count))
                service.wait_until_idle(timeout_s=600)
                processed_count += count
            history_mb.append([process.memory_info().rss / _MB for process in processes])
            print(
                f"{processed_count:>11}{history_mb[-1][0]:>11.1f}{history_mb[-1][1]:>9.1f}",
                flush=True,
            )
        peak_mb = max(map(read_peak_resident_mb, processes))
        segmented_count = service.count_rows(
            schema.current_decisions, schema.current_decisions.c.method.is_not(None)
        )
        photograph_kb = (get_store_size_bytes(service) - empty_bytes) / segmented_count / 1000
    growth_mb = max(last - early for early, last in zip(history_mb[1], history_mb[-1], strict=True))
    print(f"peak {peak_mb:.0f} MB; growth after the first fifth {growth_mb:+.1f} MB")
    print(f"store: {photograph_kb:.0f} KB for each of {segmented_count} outlined photographs")
    sys.exit(peak_mb > 300 or growth_mb > 5 or photograph_kb > 200)


def read_peak_resident_mb(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / _MB


if __name__ == "__main__":
    main()
