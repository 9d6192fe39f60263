"""A private nginx reverse proxy for the review page, using the manual's configuration."""

import re
from pathlib import Path

from opticdisc.orchestrator.addresses import is_listening
from tests.helpers.servers import LOOPBACK, Server, find_program

_MANUAL_PATH = Path(__file__).parents[2] / "docs" / "review.md"


class Nginx(Server):
    def __init__(self, upstream_port, token, passwords):
        self.program = find_program("nginx")
        super().__init__(LOOPBACK)
        self.url = f"http://{self.host}:{self.port}"
        password_file = self.directory / "graders"
        password_file.write_text(
            "".join(f"{name}:{{PLAIN}}{password}\n" for name, password in passwords.items())
        )
        location = re.search(r"```nginx\n(.*?)```", _MANUAL_PATH.read_text(), re.DOTALL)[1]
        for old, new in (
            ("/etc/nginx/graders", password_file),
            (8000, upstream_port),
            ("THE_TOKEN", token),
        ):
            location = location.replace(str(old), str(new))
        modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temp_paths = "".join(f"{module}_temp_path {module};" for module in modules)
        (self.directory / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {temp_paths}\n"
            f"server {{ listen {self.host}:{self.port};\n{location}}} }}\n"
        )

    def build_command(self):
        return [self.program, "-p", self.directory, "-c", "nginx.conf", "-e", "stderr"]

    def is_ready(self):
        return is_listening(self.port)
