"""The whole service on one machine: Redis, orchestrator, workers, Flower and the review page."""

import fcntl
import json
import os
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from celery import Celery

from opticdisc.local.supervisor import Supervisor
from opticdisc.orchestrator.addresses import LOOPBACK, is_listening
from opticdisc.orchestrator.service.problems import Problem, check_service_health
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.app import create_celery_app, require_broker
from opticdisc.shared.broker.connection import TRANSIENT_BROKER_ERRORS
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import accounts
from opticdisc.shared.store.database import Store, open_store, redact_password, to_absolute_url

# The maximum path length of a Unix socket on macOS. Linux allows four bytes more.
_MAX_SOCKET_PATH_BYTES = 103


@dataclass(frozen=True, kw_only=True)
class Ports:
    web: int
    flower: int
    metrics: int


def run_service(
    settings: Settings,
    ports: Ports,
    *,
    worker_options: Sequence[str],
    orchestrator_options: Sequence[str],
    log_message: Callable[[str], None],
) -> None:
    """Run until Ctrl-C, SIGTERM or the closing of the terminal."""
    app = create_celery_app(settings)
    base_command = [sys.executable, "-P", "-m", "opticdisc"]
    metrics_options = ["--metrics-host", LOOPBACK, "--metrics-port", str(ports.metrics)]
    commands = {
        "orchestrator": [*base_command, "orchestrate", *metrics_options, *orchestrator_options],
        "worker": [*base_command, "worker", *worker_options],
        "flower": [*base_command, "flower", "--host", LOOPBACK, "--port", str(ports.flower)],
        "web": [*base_command, "web", "--host", LOOPBACK, "--port", str(ports.web)],
    }
    _check_home(settings.home)
    if settings.broker_url == settings.default_broker_url:
        commands = {"redis": _build_redis_command(settings.home), **commands}
    else:
        require_broker(app)
    # A configured token is read by the web process itself, and is never printed.
    token = "" if os.environ.get("OPTICDISC_WEB_TOKEN", "").strip() else secrets.token_urlsafe(24)
    environment = {
        "OPTICDISC_HOME": str(settings.home),
        "OPTICDISC_DATABASE_URL": settings.database_url,
        "OPTICDISC_BROKER_URL": settings.broker_url,
        "OPTICDISC_WEB_START_TOKEN": token,
    }

    with _lock_home(settings):
        with open_store(settings.database_url) as store:
            # A link logs nobody in once an account exists.
            token = "" if accounts.has_accounts(store) else token
        _set_stop_signal_handler(signal.default_int_handler)
        with Supervisor(settings.home, commands, environment) as supervisor:
            try:
                log_message("Starting...")
                _wait_for_startup(supervisor, app, ports)
                log_message(_format_banner(settings, app, ports, token, supervisor.log_directory))
                _monitor_health(supervisor, settings, log_message)
            except KeyboardInterrupt:
                pass
            finally:
                # A second Ctrl-C must not return to the shell while any process still runs.
                _set_stop_signal_handler(signal.SIG_IGN)
    log_message("Stopped. Unfinished work goes on at the next start.")


def _check_home(home: Path) -> None:
    """`home` will contain sockets, whose paths have a length limit and are used in URLs."""
    is_too_long = len(os.fsencode(home / "supervisor.sock")) > _MAX_SOCKET_PATH_BYTES
    if is_too_long or set(str(home)) & set(";?#%"):
        raise OpticDiscError(
            f"The path {home} cannot hold a socket. "
            "Set OPTICDISC_HOME to a short one with none of ; ? # %."
        )


def _set_stop_signal_handler(handler: Callable[..., object] | signal.Handlers) -> None:
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, handler)


def _build_redis_command(home: Path) -> list[str]:
    """Return the command for a Redis on a private socket. The store makes persistence needless."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise OpticDiscError(
            "redis-server is not installed. Install it (apt install redis-server, brew install "
            "redis, or conda install -c conda-forge redis-server), or set OPTICDISC_BROKER_URL to "
            "a Redis that is running. `opticdisc run` needs no server."
        )
    socket_options = ["--unixsocket", str(home / "redis.sock"), "--unixsocketperm", "700"]
    return [program, "--port", "0", *socket_options, "--dir", str(home), "--save", ""]


@contextmanager
def _lock_home(settings: Settings) -> Iterator[None]:
    """Lock `settings.home`, and write the URLs there for commands in other terminals."""
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (settings.home / "up.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OpticDiscError(
                f"`opticdisc up` is already running in {settings.home}. "
                "See `opticdisc status`, or set OPTICDISC_HOME to run a second service."
            ) from None
        urls = {
            "database_url": to_absolute_url(settings.database_url),
            "broker_url": settings.broker_url,
        }
        urls_file = settings.home / "up.json"
        # Replaced atomically, since another command may be reading it.
        partial_file = urls_file.with_suffix(".partial")
        partial_file.touch(mode=0o600)
        partial_file.write_text(json.dumps(urls))
        partial_file.replace(urls_file)
        try:
            yield
        finally:
            urls_file.unlink(missing_ok=True)


def _wait_for_startup(supervisor: Supervisor, app: Celery, ports: Ports) -> None:
    while not (all(map(is_listening, vars(ports).values())) and _has_worker(app)):
        for name in supervisor.get_exit_times():
            log_path = supervisor.log_directory / f"{name}.log"
            last_line = _read_last_line(log_path).removeprefix("Error: ")
            raise OpticDiscError(f"The {name} did not start. {last_line}\nIts log is {log_path}.")
        supervisor.sleep_and_check(0.2)


def _read_last_line(log_path: Path) -> str:
    return log_path.read_text(errors="replace").rstrip().rpartition("\n")[2]


def _has_worker(app: Celery) -> bool:
    try:
        with heartbeats.connect_to_broker(app) as redis:
            return any(node.queues for node in heartbeats.list_nodes(redis))
    except TRANSIENT_BROKER_ERRORS:
        return False


def _format_banner(
    settings: Settings, app: Celery, ports: Ports, token: str, log_directory: Path
) -> str:
    login_suffix = (
        f"?token={token}" if token else " (`opticdisc link` prints a link that logs you in)"
    )
    return f"""
  Review page  http://{LOOPBACK}:{ports.web}/{login_suffix}
  Flower       http://{LOOPBACK}:{ports.flower}/
  Metrics      http://{LOOPBACK}:{ports.metrics}/metrics
  Store        {redact_password(settings.database_url)}
  Broker       {app.connection_for_write().as_uri()}
  Logs         {log_directory}

Ready. In another terminal: opticdisc submit PHOTOGRAPHS --wait. Ctrl-C stops everything."""


def _monitor_health(
    supervisor: Supervisor, settings: Settings, log_message: Callable[[str], None]
) -> None:
    """Report each restart of a program, each new problem, and each recovery."""
    reported_exit_times: dict[str, int] = {}
    previous_problems: set[Problem] = set()
    reported_problems: set[Problem] = set()
    with Store(settings.database_url) as store:
        while True:
            supervisor.sleep_and_check(2)
            for name, exit_time in supervisor.get_exit_times().items():
                if reported_exit_times.get(name) != exit_time:
                    reported_exit_times[name] = exit_time
                    exit_time_text = time.strftime("%H:%M:%S", time.localtime(exit_time))
                    log_path = supervisor.log_directory / f"{name}.log"
                    log_message(
                        f"{exit_time_text} The {name} ended and was restarted. See {log_path}."
                    )
            problems = check_service_health(store, settings.broker_url, settings.stall_after_s)
            now = time.strftime("%H:%M:%S")
            # Require two consecutive checks, since one may coincide with a restart.
            for problem in problems:
                if problem in previous_problems - reported_problems:
                    reported_problems.add(problem)
                    log_message(f"{now} Problem: {problem.text}")
            previous_problems = set(problems)
            if reported_problems and not previous_problems:
                reported_problems.clear()
                log_message(f"{now} Healthy again.")
