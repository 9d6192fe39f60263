"""Fixtures for real servers, and settings that apply to every test."""

import os

import pytest
from hypothesis import HealthCheck, settings

from opticdisc.shared.store.database import open_store
from tests.helpers import servers

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def _forbid_skip_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"CI must run every test. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip_in_ci((yield))


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("OPTICDISC_")]:
            patch.delenv(name)
        patch.setenv("OPTICDISC_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def program():
    """`program(name)` returns the executable's path, or skips the test if it is missing."""

    def find_or_skip(name):
        try:
            return servers.find_program(name)
        except servers.MissingProgramError as error:
            pytest.skip(str(error))

    return find_or_skip


@pytest.fixture(scope="session")
def redis_server(program):
    program("redis-server")
    with servers.Redis() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server(program):
    program("initdb")
    with servers.Postgres() as server:
        yield server


@pytest.fixture
def broker_url(redis_server):
    """An empty broker."""
    redis_server.start()
    with redis_server.create_client() as client:
        client.flushall()
    return redis_server.url


@pytest.fixture
def postgres_url(postgres_server):
    """An empty PostgreSQL database."""
    postgres_server.start()
    return postgres_server.create_database()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'opticdisc.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """An empty database for each backend."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def sqlite_store(sqlite_url):
    with open_store(sqlite_url) as opened:
        yield opened


@pytest.fixture
def store(database_url):
    """A new store for each database backend."""
    with open_store(database_url) as new_store:
        yield new_store
