"""A private Redis and a private PostgreSQL on loopback, for the tests and the benchmarks.

with Redis() as redis, Postgres() as postgres:
    broker_url, database_url = redis.url, postgres.new_database()
"""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import redis

LOOPBACK = "127.0.0.1"


class MissingProgramError(Exception):
    pass


def find_program(name):
    """Search PATH, Python's directory (conda), and Debian's directories of nginx and PostgreSQL."""
    postgres_directories = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name)
    )
    directories = [
        os.environ.get("PATH", ""),
        Path(sys.executable).parent,
        "/usr/sbin",
        *postgres_directories,
    ]
    program_path = shutil.which(name, path=os.pathsep.join(map(str, directories)))
    if program_path is None:
        raise MissingProgramError(f"{name} is not installed")
    return program_path


def find_free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def wait_until(condition, *, timeout_s=60.0, description="the condition", interval_s=0.05):
    """Return the first true value of `condition()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"waited {timeout_s:g} s for {description}")
        time.sleep(interval_s)
    return value


@contextmanager
def suspend_processes(*processes):
    """Suspend `processes` and their children, leaving their connections open."""
    suspended = []
    try:
        for parent in [psutil.Process(process.pid) for process in processes]:
            parent.suspend()
            suspended.append(parent)
            for child in parent.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.suspend()
                    suspended.append(child)
        yield
    finally:
        for process in suspended:
            with suppress(psutil.NoSuchProcess):
                process.resume()


class Server:
    """A child process that keeps its port and its directory across restarts."""

    crash_signal = signal.SIGKILL

    def __init__(self, host):
        self.host = host
        self.port = find_free_port()
        # Not under pytest's directory, which only its owner may enter.
        self.directory = Path(tempfile.mkdtemp(prefix="opticdisc-server-"))
        self.process = None
        self.run_as = {}

    def start(self):
        if self.process is not None:
            return
        log_path = self.directory / "log"
        with log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.build_command(), cwd=self.directory, stdout=log, stderr=log, **self.run_as
            )
        wait_until(
            lambda: self.process.poll() is not None or self.is_ready(), description="the server"
        )
        if self.process.poll() is not None:
            raise RuntimeError(f"the server did not start:\n{log_path.read_text()}")

    def stop(self):
        """Simulate a crash: clients are not notified and nothing is saved."""
        if self.process is not None:
            self.process.send_signal(self.crash_signal)
            self.process.wait()
            self.process = None

    def suspend_server(self):
        return suspend_processes(self.process)

    def restart(self, *, downtime_s=0.0):
        self.stop()
        time.sleep(downtime_s)
        self.start()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)


class Redis(Server):
    """Has no persistence, so it restarts empty."""

    def __init__(self, host=LOOPBACK):
        self.program = find_program("redis-server")
        super().__init__(host)
        self.url = f"redis://{host}:{self.port}/0"

    def build_command(self):
        address = ["--bind", self.host, "--port", str(self.port), "--protected-mode", "no"]
        return [self.program, *address, "--save", ""]

    def create_client(self):
        return redis.Redis.from_url(self.url, retry=None)

    def is_ready(self):
        try:
            with self.create_client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False


class Postgres(Server):
    """`durable=True` enables fsync, as on a production server."""

    # PostgreSQL's "immediate" shutdown: the next start recovers from the write-ahead log.
    crash_signal = signal.SIGQUIT

    def __init__(self, host=LOOPBACK, *, durable=False):
        self.bin_directory = Path(find_program("initdb")).resolve().parent
        super().__init__(host)
        self.durable = durable
        self.database_numbers = itertools.count()
        self.data_directory = self.directory / "data"
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self.directory, "nobody")
            self.run_as = {"user": "nobody", "extra_groups": []}

    def start(self):
        if not self.data_directory.exists():
            options = ["--username=opticdisc", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            subprocess.run(
                [self.bin_directory / "initdb", "--no-sync", *options, self.data_directory],
                cwd=self.directory,
                stdout=subprocess.DEVNULL,
                check=True,
                **self.run_as,
            )
            (self.data_directory / "pg_hba.conf").write_text("host all all samenet trust\n")
        super().start()

    def build_command(self):
        settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "on" if self.durable else "off",
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [self.bin_directory / "postgres", "-D", self.data_directory, *options]

    def connect(self, database="postgres"):
        return psycopg.connect(
            host=self.host, port=self.port, user="opticdisc", dbname=database, autocommit=True
        )

    def is_ready(self):
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def create_database(self):
        """Return the URL of an empty database."""
        name = f"store_{next(self.database_numbers)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://opticdisc@{self.host}:{self.port}/{name}"
