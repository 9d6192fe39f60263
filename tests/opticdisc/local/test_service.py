"""`opticdisc up`, started in one terminal and used from another."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from opticdisc.local.service import _build_redis_command
from opticdisc.local.supervisor import Supervisor
from tests.helpers.photographs import write_photographs
from tests.helpers.servers import wait_until

OPTICDISC = [sys.executable, "-m", "opticdisc"]


@pytest.fixture
def home(monkeypatch):
    # Not under pytest's temporary directory, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="my home ") as directory:
        monkeypatch.setenv("OPTICDISC_HOME", directory)
        yield Path(directory)


def run_cli(*arguments, **environment):
    command = [*OPTICDISC, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=180
    )


def read_until(process, expected_text):
    output = ""
    while expected_text not in output:
        line = process.stdout.readline()
        assert line, output
        output += line
    return output


def find_processes(home):
    def get_home(process):
        return (process.info["environ"] or {}).get("OPTICDISC_HOME")

    def is_private_redis(process):  # Redis overwrites its environment with its title.
        return process.info["cwd"] == str(home.resolve())

    processes = psutil.process_iter(["environ", "cwd"])
    return [
        process
        for process in processes
        if (get_home(process) == str(home) or is_private_redis(process))
        and process.pid != os.getpid()
    ]


def test_up_serves_a_second_terminal_restarts_crashed_programs_and_leaves_no_process(
    home, tmp_path, program
):
    program("redis-server")
    watched_directory = tmp_path / "export ; 100%"
    write_photographs(watched_directory, 1)
    write_photographs(tmp_path / "more", 1, first_seed=1)
    # The other commands do not get this variable.
    environment = os.environ | {"OPTICDISC_DATABASE_URL": "sqlite:///elsewhere.db"}
    command = [*OPTICDISC, "up", "--watch", watched_directory.name, "--concurrency=1"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            output = read_until(up, "Ready")
            for url in (urls := re.findall(r"http://127\.0\.0\.1:\S+", output)):
                assert httpx.get(url, follow_redirects=True, timeout=60).status_code == 200
            assert len(urls) == 3
            assert "already running" in run_cli("up").stderr

            descendants = psutil.Process(up.pid).children(recursive=True)
            addresses = {
                connection.laddr.ip
                for process in descendants
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
            assert addresses == {"127.0.0.1"}
            (redis,) = (process for process in descendants if "redis" in process.name())
            redis.kill()
            assert "redis ended and was restarted" in up.stdout.readline()

            submitted = run_cli("submit", tmp_path / "more", "--wait")
            assert submitted.returncode == 0, submitted.stderr

            def has_two_decisions():
                status = json.loads(run_cli("status", "--json").stdout)
                counts = status["counts"]
                return status["healthy"] and counts["measured"] + counts["review"] == 2

            wait_until(has_two_decisions)

            moved_directory = watched_directory.rename(tmp_path / "away")
            read_until(up, "Problem: The orchestrator's duty 'watch' is held up")
            moved_directory.rename(watched_directory)
            read_until(up, "Healthy again")
        finally:
            up.send_signal(signal.SIGINT)
            up.wait(120)

    assert up.returncode == 0
    assert find_processes(home) == []
    assert (tmp_path / "elsewhere.db").exists()
    assert not (home / "up.json").exists()


def test_orphans_of_a_killed_supervisord_are_killed_at_exit_or_at_the_next_start(home, program):
    commands = {"redis": _build_redis_command(home), "other": [program("sleep"), "600"]}

    def start_and_kill(supervisor):
        wait_until(lambda: (home / "redis.sock").exists())
        wait_until(lambda: len(psutil.Process(supervisor.process.pid).children()) == 2)
        orphans = psutil.Process(supervisor.process.pid).children()
        supervisor.process.kill()
        supervisor.process.wait()
        return orphans

    def filter_running(processes):
        return [
            process
            for process in processes
            if process.is_running() and process.status() != "zombie"
        ]

    first_orphans = start_and_kill(Supervisor(home, commands, {}).__enter__())
    assert len(filter_running(first_orphans)) == 2
    with Supervisor(home, commands, {}) as supervisor:
        wait_until(lambda: not filter_running(first_orphans), timeout_s=5)
        orphans = start_and_kill(supervisor)

    wait_until(lambda: not filter_running(orphans), timeout_s=5)


def test_up_reports_an_invalid_option_and_leaves_no_process(home, program):
    program("redis-server")

    process = run_cli("up", "--send-to", "nowhere", "--concurrency=1")

    assert process.returncode == 1
    assert "'nowhere' is no destination" in process.stderr
    assert find_processes(home) == []


def test_up_explains_how_to_install_redis(home):
    process = run_cli("up", PATH=str(home))

    assert process.returncode == 1
    assert "redis-server is not installed" in process.stderr


@pytest.mark.parametrize("name", ["a;b", "long" * 30])
def test_up_rejects_a_home_that_is_invalid_as_a_socket_path(home, name):
    process = run_cli("up", OPTICDISC_HOME=str(home / name), PATH=str(home))

    assert "cannot hold a socket" in process.stderr


def test_up_reports_a_port_that_is_in_use(home):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = run_cli("up", "--flower-port", listener.getsockname()[1])

    assert process.returncode == 1
    assert "Choose another with --flower-port" in process.stderr


def test_status_with_no_service_is_unhealthy_and_still_json(home):
    process = run_cli("status", "--json")

    assert process.returncode == 1
    assert json.loads(process.stdout)["healthy"] is False
