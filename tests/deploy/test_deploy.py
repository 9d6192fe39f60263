"""The files in deploy/. No container engine is needed: their commands are run unmodified."""

import re
import shlex
import subprocess
import sys
import tomllib

import httpx
import pytest
import typer
import yaml
from packaging.requirements import Requirement

from opticdisc.cli import build_app
from opticdisc.orchestrator.addresses import is_listening
from opticdisc.shared.broker.steps import STEPS
from opticdisc.shared.store.schema import current_decisions
from tests.helpers.deployment import REPOSITORY_ROOT, Deployment, read_results
from tests.helpers.photographs import write_photographs
from tests.helpers.servers import find_free_port, wait_until

DEPLOY = REPOSITORY_ROOT / "deploy"
COMPOSE_TEXT = (DEPLOY / "compose.yaml").read_text()
SERVICES = yaml.safe_load(COMPOSE_TEXT)["services"]
OWN_SERVICES = {
    name: service for name, service in SERVICES.items() if service["image"].startswith("opticdisc")
}
UNITS = sorted((DEPLOY / "systemd").glob("*.service"))
SECRET = "0123456789abcdef0123456789abcdef"


def parse_unit_command(unit):
    (line,) = re.findall(r"^ExecStart=\S+/opticdisc (.*)", unit.read_text(), re.MULTILINE)
    return shlex.split(line.replace("%i", "net"))


def test_compose_has_no_default_password_and_publishes_only_on_loopback():
    assert set(re.findall(r"\$\{\w+(.?.?)", COMPOSE_TEXT)) == {":?"}
    published_ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert published_ports
    assert all(port.startswith("127.0.0.1:") for port in published_ports)


def test_compose_has_one_scalable_service_for_each_queue():
    for step in STEPS:
        assert step in OWN_SERVICES, f"Add a service for the queue {step} to deploy/compose.yaml."
        assert OWN_SERVICES[step]["command"][:3] == ["worker", "--queues", step]
        assert not {"ports", "container_name"} & OWN_SERVICES[step].keys()
        assert all(volume.endswith(":ro") for volume in OWN_SERVICES[step]["volumes"])


def test_compose_forwards_settings_and_mounts_the_watched_directory_for_web():
    assert all(
        service["env_file"][0]["path"] == ".env"
        for name, service in OWN_SERVICES.items()
        if name != "flower"
    )
    assert OWN_SERVICES["web"]["volumes"] == OWN_SERVICES["orchestrator"]["volumes"]


def test_the_manuals_recipe_creates_an_env_file_readable_only_by_its_owner(tmp_path):
    manual = (REPOSITORY_ROOT / "docs/operations.md").read_text()
    recipe = manual.partition("cd deploy\n")[2].partition("docker compose")[0]

    subprocess.run(["sh", "-ec", recipe], cwd=tmp_path, umask=0o022, check=True)

    assert (tmp_path / ".env").stat().st_mode & 0o077 == 0
    variables = re.findall(r"^(\w+)=.", (tmp_path / ".env").read_text(), re.MULTILINE)
    assert set(variables) >= set(re.findall(r"\$\{(\w+)", COMPOSE_TEXT))


def test_the_lock_file_pins_every_dependency_within_its_bounds():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    pins = re.findall(r"^(\S+)==(\S+)", (DEPLOY / "constraints.txt").read_text(), re.MULTILINE)

    for requirement in map(Requirement, project["dependencies"]):
        pinned_versions = [version for name, version in pins if name == requirement.name]
        assert pinned_versions, f"{requirement.name} is not pinned. Run `make lock`."
        assert all(version in requirement.specifier for version in pinned_versions), (
            "Run `make lock`."
        )


def test_the_lock_file_has_neither_a_registry_address_nor_pyjpegls():
    assert not re.search(r"://|pyjpegls", (DEPLOY / "constraints.txt").read_text())


def test_the_image_runs_as_a_user_and_is_built_from_all_the_packages():
    last_stage = (DEPLOY / "Dockerfile").read_text().rpartition("FROM ")[2]
    included_paths = re.findall(
        r"^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE
    )
    packages = {path.parent.name for path in REPOSITORY_ROOT.glob("*/__init__.py")}

    assert re.search(r"^USER [1-9]\d*$", last_stage, re.MULTILINE)
    assert packages - {"tests", "benchmarks"} <= set(included_paths)


def test_the_commands_of_compose_start_a_working_service(tmp_path, postgres_server, broker_url):
    """Only addresses differ: loopback hosts, free ports, and a local directory for /export."""
    write_photographs(tmp_path / "export", 2)
    ports = {
        mapping.rpartition(":")[2]: str(find_free_port())
        for service in OWN_SERVICES.values()
        for mapping in service.get("ports", [])
    }
    replacements = ports | {
        "/export": str(tmp_path / "export"),
        "/results": str(tmp_path / "results"),
    }

    with Deployment(tmp_path, postgres_server.create_database(), broker_url) as service:
        for name, container in OWN_SERVICES.items():
            if container.get("profiles"):
                continue
            environment = {
                key: re.sub(r"\$\{.*?\}", SECRET, value).replace("0.0.0.0", "127.0.0.1")
                for key, value in container["environment"].items()
                if not key.endswith("_URL")
            }
            command = [replacements.get(argument, argument) for argument in container["command"]]
            process = service.start(*command, **environment)
            if name == "migrate":
                assert process.wait(120) == 0, service.read_log()
        wait_until(lambda: service.count_rows(current_decisions) == 2, timeout_s=180)
        wait_until(lambda: all(is_listening(int(port)) for port in ports.values()))

        service.run(*OWN_SERVICES["orchestrator"]["healthcheck"]["test"][2:])
        service.run(
            *(
                replacements.get(argument, argument)
                for argument in OWN_SERVICES["export"]["command"]
            )
        )
        assert len(read_results(tmp_path / "results")) == 2
        flower_url = f"http://127.0.0.1:{ports['5555']}/"
        assert httpx.get(flower_url, timeout=60).status_code == 401
        assert httpx.get(flower_url, auth=("operator", SECRET), timeout=60).status_code == 200
        assert SECRET not in service.read_log()


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.stem)
def test_the_cli_parses_each_units_command(unit):
    name, *arguments = parse_unit_command(unit)
    command = typer.main.get_command(build_app()).commands[name]

    assert command.make_context(name, arguments).args == []


def test_systemd_accepts_the_units(tmp_path, program):
    for unit in UNITS:
        text = unit.read_text().replace("/opt/opticdisc/bin/opticdisc", sys.executable)
        (tmp_path / unit.name).write_text(text)

    process = subprocess.run(
        [program("systemd-analyze"), "verify", *tmp_path.glob("*.service")],
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stderr
    assert "opticdisc" not in process.stderr
