"""Times every interface and stage, and any peer, and prints Markdown tables.

    python -m benchmarks.speed
    python -m benchmarks.speed --full
    python -m benchmarks.speed --inputs sets/drishti-gs --interfaces stages run submit \\
        --counts 1 100 500 --peer 'Other=other-tool {photographs} {out}'
"""

import argparse
import compileall
import os
import platform
import shutil
import signal
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.speed import local, queued, stages, tables
from benchmarks.speed.inputs import InputSource
from opticdisc.local.cpu_count import get_cpu_count
from tests.helpers.deployment import REPOSITORY_ROOT

# In this order, `fuse` changes the store only after the others have read it.
TIMERS = {
    "run": local.time_run,
    "run-one-core": local.time_run_on_one_core,
    "run-again": local.time_repeated_run,
    "api": local.time_api,
    "api-every-core": local.time_api_on_all_cores,
    "analyse-many": local.time_analyse_many,
    "submit": queued.time_submit,
    "watch": queued.time_watch,
    "c-store": queued.time_c_store,
    "upload": queued.time_upload,
    "alone": partial(queued.time_upload, is_sequential=True),
    "export": local.time_export,
    "fuse": local.time_fuse,
    "evaluate": local.time_evaluate,
}
INTERFACES = ("stages", *TIMERS, "latency", "help")
QUICK_INPUTS, QUICK_COUNTS = ["dicom:2048x1536"], [1, 30, 90]
FULL_INPUTS = [
    *(f"{kind}:{size}" for kind in ("jpeg", "png") for size in ("512x512", "6000x4000")),
    "jpeg:2048x1536",
    *(f"dicom:{size}" for size in ("512x512", "2048x1536", "6000x4000")),
]
FULL_COUNTS = [1, 100, 5000]
_STAGE_PHOTOGRAPH_COUNT = 32


def parse_options(arguments):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_option = parser.add_argument
    add_option("--full", action="store_true", help="every format and size, up to 5,000 photographs")
    add_option("--inputs", nargs="+", help="jpeg:WxH, png:WxH, dicom:WxH, or a directory of images")
    add_option("--counts", nargs="+", type=int, help="how many photographs to give each interface")
    add_option("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES, metavar="NAME",
        help=f"of {', '.join(INTERFACES)}")  # fmt: skip
    add_option("--peer", action="append", default=[], metavar="NAME=COMMAND",
        help="another tool; {photographs} and {out} are directories")  # fmt: skip
    add_option("--peer-count", type=int, default=11, help="photographs for a peer (default: 11)")
    add_option(
        "--most-gb", type=float, default=3, help="limit a count to this input size (default: 3)"
    )
    options = parser.parse_args(arguments)
    try:
        texts = options.inputs or (FULL_INPUTS if options.full else QUICK_INPUTS)
        options.inputs = [InputSource(text) for text in texts]
    except ValueError as error:
        parser.error(str(error))
    options.counts = options.counts or (FULL_COUNTS if options.full else QUICK_COUNTS)
    if min(options.counts) < 1 or options.peer_count < 2:
        parser.error("--counts must be at least 1, and --peer-count at least 2")
    if not all("{photographs}" in text.partition("=")[2] for text in options.peer):
        parser.error("write a peer as 'NAME=command {photographs} {out}'")
    return options


def time_interfaces(source, interfaces, counts, temporary_directory, failures):
    """Return a series for each of `interfaces`. Errors are appended to `failures`."""
    costs = defaultdict(dict)
    for count in sorted(set(counts)) if interfaces else []:
        directory = temporary_directory / str(count)
        workload = local.Workload(
            source=source,
            directory=directory,
            paths=source.write_files(directory / "images", count),
        )
        for name, interface in interfaces.items():
            print(f"{source.name}: {name}, {count:,}", file=sys.stderr)
            try:
                if cost := interface(workload):
                    costs[name][count] = cost
            except (RuntimeError, TimeoutError) as error:
                print(error, file=sys.stderr)
                failures.append([source.name, name, f"{count:,}"])
        shutil.rmtree(directory)
    return [tables.Series(interface=name, source=source.name, costs=costs[name]) for name in costs]


def main(arguments=None):
    options = parse_options(arguments)
    own_timers = {name: TIMERS[name] for name in TIMERS if name in options.interfaces}
    peers = dict(text.split("=", 1) for text in options.peer)
    peers = {name: partial(local.time_peer, command) for name, command in peers.items()}
    series, peer_series, stages_s, other_rows, failures = [], [], {}, [], []
    # An installed package has its bytecode; a checkout may not.
    for package in ("opticdisc", "orchestrator", "shared", "workers"):
        compileall.compile_dir(REPOSITORY_ROOT / package, quiet=1)
    load = os.getloadavg()[0]
    for source in options.inputs:
        max_count = max(1, int(options.most_gb * 1e9 / source.mean_size_bytes))
        with tempfile.TemporaryDirectory(prefix="opticdisc-speed-") as path:
            temporary_directory = Path(path)
            if "stages" in options.interfaces:
                count = min(_STAGE_PHOTOGRAPH_COUNT, max_count, max(options.counts))
                with threadpool_limits(1):
                    stages_s[source.name] = stages.measure_stage_cpu_s(
                        source, temporary_directory, count
                    )
            counts = [min(count, max_count) for count in options.counts]
            series += time_interfaces(source, own_timers, counts, temporary_directory, failures)
            peer_counts = [1, options.peer_count]
            peer_series += time_interfaces(
                source, peers, peer_counts, temporary_directory, failures
            )
            if "latency" in options.interfaces:
                latency_s = queued.measure_decision_latency_s(
                    source, temporary_directory / "latency"
                )
                other_rows.append([f"intake to decision, {source.name}", f"{latency_s:.3f} s"])
    if "help" in options.interfaces:
        other_rows.append(["`opticdisc --help`", f"{local.measure_help_wall_s():.3f} s"])

    sizes_bytes = {source.name: source.mean_size_bytes for source in options.inputs}
    sections = [
        f"{platform.machine()}, {get_cpu_count()} cores, Python {platform.python_version()}; "
        f"load {load:.1f} at the start.\n",
        tables.format_stages(stages_s, sizes_bytes),
        tables.format_marginal_costs(series + peer_series),
        tables.format_total_costs(series),
        tables.format_table(
            "Waits and cores",
            ["what", "measured"],
            other_rows + tables.compute_speed_up_rows(series),
        ),
        tables.format_table("Failed", ["input", "interface", "photographs"], failures),
    ]
    print("\n".join(filter(None, sections)))
    return 1 if failures else 0


if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
