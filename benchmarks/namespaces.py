"""Runs one worker per queue, each in its own network namespace and with no shared directory.

    sudo python -m benchmarks.namespaces --photographs 100

Needs Linux, root and iproute2. Everything runs inside an outer namespace, so the machine's own
network is neither used nor changed.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.cluster import create_parser, load_source_jpegs, start_cluster
from opticdisc.shared.broker.steps import STEPS
from tests.helpers.deployment import read_results
from tests.helpers.photographs import generate_copies

_NETWORK = "10.77.0"
_IN_NAMESPACE_VARIABLE = "INSIDE_BENCHMARK_NAMESPACE"


def run_ip_commands(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def add_host(name, number, hidden_directory):
    """Create a network namespace, and return the command prefix that runs a program in it."""
    run_ip_commands(
        f"netns add {name}",
        f"link add {name} type veth peer name eth0 netns {name}",
        f"link set {name} master switch up",
        f"-netns {name} address add {_NETWORK}.{number}/24 dev eth0",
        f"-netns {name} link set eth0 up",
    )
    mount_script = 'mount -t tmpfs empty "$0" && exec "$@"'
    return ["ip", "netns", "exec", name, "sh", "-c", mount_script, hidden_directory]


def main():
    options = create_parser(__doc__, photographs=100).parse_args()
    if _IN_NAMESPACE_VARIABLE not in os.environ:
        os.environ[_IN_NAMESPACE_VARIABLE] = "yes"
        os.execvp("unshare", ["unshare", "--net", "--mount", *sys.orig_argv])
    subprocess.run(["mount", "-t", "tmpfs", "empty", "/run"], check=True)
    run_ip_commands(
        "link set lo up",
        "link add switch type bridge",
        f"address add {_NETWORK}.1/24 dev switch",
        "link set switch up",
    )
    with start_cluster(f"{_NETWORK}.1") as (service, _, _):
        directory = service.directory / "photographs"
        directory.mkdir()
        for name, data in generate_copies(load_source_jpegs(options), options.photographs):
            (directory / name).write_bytes(data)
        workers = [
            service.start(
                "worker",
                f"--queues={step}",
                "--concurrency=1",
                prefix=add_host(f"host-{step}", number, service.directory),
            )
            for number, step in enumerate(STEPS, start=2)
        ]
        service.wait_for_workers(len(workers))
        networks = {Path(f"/proc/{worker.pid}/ns/net").readlink() for worker in workers}
        access_count = sum(
            Path(f"/proc/{worker.pid}/root{directory}").exists() for worker in workers
        )
        service.run("submit", directory, "--wait")
        service.run("export", "--out", service.directory / "queued")
        service.run("run", directory, "--out", service.directory / "local")
        queued_rows, local_rows = (
            read_results(service.directory / name) for name in ("queued", "local")
        )
    match_count = sum(queued_rows.get(file) == row for file, row in local_rows.items())
    print(f"{len(networks)} network namespaces; {access_count} workers can see the input directory")
    print(f"{match_count} of {options.photographs} rows are those of `opticdisc run`")
    sys.exit(
        match_count != options.photographs or access_count > 0 or len(networks) != len(workers)
    )


if __name__ == "__main__":
    main()
