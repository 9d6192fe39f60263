"""Supervising programs with supervisord, for the lifetime of the calling process."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from xmlrpc.client import Fault, ServerProxy

import psutil
from billiard.util import set_pdeathsig
from supervisor.xmlrpc import SupervisorTransport

from opticdisc.shared.errors import OpticDiscError

_SOCKET_FILE = "supervisor.sock"
# Set to the home directory in the environment of every supervised process.
_HOME_MARKER_VARIABLE = "UP_STARTED_IN"
_RPC_TIMEOUT_S, _STOP_TIMEOUT_S, _ORPHAN_STOP_TIMEOUT_S = 5, 90, 5
_CONFIG_HEADER = f"""\
[supervisord]
nodaemon=true
silent=true
logfile=logs/supervisor.log
childlogdir=logs

[unix_http_server]
file={_SOCKET_FILE}

[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
"""
# Commands and directories are passed in the environment, where ";" and "%" need no escaping.
_PROGRAM_TEMPLATE = """
[program:{name}]
command=%(ENV_UP_COMMAND_{order})s
directory=%(ENV_UP_DIRECTORY)s
priority={order}
autorestart=true
startsecs=0
stopwaitsecs=30
killasgroup=true
redirect_stderr=true
stdout_logfile=logs/{name}.log
stdout_logfile_maxbytes=20MB
stdout_logfile_backups=5
"""


def _set_parent_death_signal() -> None:
    if sys.platform == "linux":
        set_pdeathsig(signal.SIGTERM)


class _TimeoutTransport(SupervisorTransport):
    def request(self, *args: Any, **options: Any) -> Any:
        self.connection = self._get_connection()
        self.connection.connect()
        self.connection.sock.settimeout(_RPC_TIMEOUT_S)
        self.headers = {"Content-Type": "text/xml"}
        return super().request(*args, **options)


def _find_orphans(home: Path) -> Iterator[psutil.Process]:
    for process in psutil.process_iter(["cmdline", "environ"]):
        # Redis overwrites its environment with its title, which names its socket.
        title = " ".join(process.info["cmdline"] or ())
        is_private_redis = f"-server unixsocket:{home / 'redis.sock'}" in title
        if is_private_redis or (process.info["environ"] or {}).get(_HOME_MARKER_VARIABLE) == str(
            home
        ):
            yield process


def _kill_orphans(home: Path) -> None:
    """Kill the processes that a killed or frozen supervisord of `home` left running."""
    for stop_signal in (signal.SIGTERM, signal.SIGKILL):
        for process in _find_orphans(home):
            with suppress(psutil.Error):
                process.send_signal(stop_signal)
        deadline_s = time.monotonic() + _ORPHAN_STOP_TIMEOUT_S
        while any(_find_orphans(home)) and time.monotonic() < deadline_s:
            time.sleep(0.1)


class Supervisor:
    """Starts `commands` in their order on entry, and stops them in reverse on exit."""

    def __init__(
        self, home: Path, commands: Mapping[str, Sequence[str]], environment: Mapping[str, str]
    ) -> None:
        self.log_directory = home / "logs"
        self._home = home
        self._commands = commands
        self._environment = environment

    def __enter__(self) -> Self:
        self.log_directory.mkdir(exist_ok=True)
        _kill_orphans(self._home)
        configuration = _CONFIG_HEADER
        environment = {**os.environ, **self._environment, "UP_DIRECTORY": str(Path.cwd())}
        environment[_HOME_MARKER_VARIABLE] = str(self._home)
        for order, (name, command) in enumerate(self._commands.items()):
            configuration += _PROGRAM_TEMPLATE.format(name=name, order=order)
            environment[f"UP_COMMAND_{order}"] = shlex.join(command)
        (self._home / "supervisord.conf").write_text(configuration)
        # In this session, the SIGHUP of a closed terminal would make supervisord restart.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "supervisor.supervisord", "-c", "supervisord.conf"],
            cwd=self._home,
            env=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_set_parent_death_signal,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_TIMEOUT_S)
        _kill_orphans(self._home)

    def sleep_and_check(self, duration_s: float) -> None:
        time.sleep(duration_s)
        if self.process.poll() is not None:
            raise OpticDiscError(
                f"supervisord ended, so everything was stopped. "
                f"See {self.log_directory}, then start again."
            )

    def get_exit_times(self) -> dict[str, int]:
        """Return the Unix time of the last exit of each program that has exited."""
        transport = _TimeoutTransport(serverurl=f"unix://{self._home / _SOCKET_FILE}")
        try:
            with ServerProxy("http://localhost", transport=transport) as server:
                programs: Any = server.supervisor.getAllProcessInfo()
        except OSError, Fault:
            return {}
        return {program["name"]: program["stop"] for program in programs if program["stop"]}
