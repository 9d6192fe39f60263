"""TLS connections to a real Redis."""

import json
import re
from contextlib import ExitStack

import pytest

from opticdisc.orchestrator.addresses import is_listening
from opticdisc.orchestrator.service.problems import get_broker_state
from opticdisc.shared.broker.app import create_celery_app, require_broker
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from tests.helpers.certificates import create_credentials
from tests.helpers.deployment import Deployment
from tests.helpers.photographs import make_jpeg
from tests.helpers.servers import Redis, wait_until

NO_KEY_USAGE = "CA cert does not include key usage extension"


class TlsRedis(Redis):
    def __init__(self, credentials, *, verify_clients):
        super().__init__()
        self.credentials, self.verify_clients = credentials, verify_clients
        self.url = f"rediss://{self.host}:{self.port}/0?ssl_ca_certs={credentials.authority}"

    def build_command(self):
        key, certificate, authority = self.credentials
        return [
            *super().build_command(), "--port", "0", "--tls-port", str(self.port),
            "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", authority,
            "--tls-auth-clients", "yes" if self.verify_clients else "no",
        ]  # fmt: skip

    def is_ready(self):
        return is_listening(self.port)


@pytest.fixture
def start_redis(program, tmp_path):
    program("openssl")
    program("redis-server")
    with ExitStack() as stack:

        def start_server(defect=None, *, verify_clients=False):
            credentials = create_credentials(tmp_path / "tls", defect)
            return stack.enter_context(TlsRedis(credentials, verify_clients=verify_clients))

        yield start_server


def assert_connects(url):
    require_broker(create_celery_app(Settings(broker_url=url)))
    assert not get_broker_state(url).fault


def assert_fails(url, pattern):
    with pytest.raises(OpticDiscError, match=pattern) as raised:
        require_broker(create_celery_app(Settings(broker_url=url)))
    assert re.search(pattern, get_broker_state(url).fault)
    return str(raised.value)


def test_broker_certificate_must_come_from_a_trusted_authority(start_redis):
    url = start_redis().url

    assert_connects(url)
    assert_fails(url.partition("?")[0], "CERTIFICATE_VERIFY_FAILED")


@pytest.mark.parametrize(
    ("defect", "pattern"),
    [
        ("no key usage", f"{NO_KEY_USAGE}.*keyUsage=critical,keyCertSign"),
        ("expired", "certificate has expired.*renew it"),
        ("unknown authority", "(issuer certificate|self-signed).*ssl_ca_certs"),
        ("wrong host", "not valid for '127.0.0.1'.*subjectAltName"),
    ],
)
def test_error_names_the_broker_the_defect_and_the_remedy(start_redis, defect, pattern):
    redis = start_redis(defect)

    message = assert_fails(redis.url.replace("//", "//:secret@"), pattern)

    assert f"127.0.0.1:{redis.port}" in message
    assert "secret" not in message


def test_missing_or_invalid_authority_file_is_reported(start_redis):
    redis = start_redis()

    redis.credentials.authority.write_text("not PEM")
    assert_fails(redis.url, "TLS fails.*ssl_ca_certs")
    redis.credentials.authority.unlink()
    assert_fails(redis.url, "TLS file .* cannot be read")


def test_broker_that_verifies_clients_needs_our_certificate(start_redis):
    redis = start_redis(verify_clients=True)
    key, certificate, _ = redis.credentials

    # Repeated, since our first write races with the server's alert.
    for _ in range(20):
        assert_fails(redis.url, "requires a TLS certificate from us.*ssl_certfile")
    assert_connects(f"{redis.url}&ssl_certfile={certificate}&ssl_keyfile={key}")


def test_stopped_broker_is_not_reported_as_a_tls_failure(start_redis):
    redis = start_redis()
    redis.stop()

    assert "Start Redis" in get_broker_state(redis.url).fault


def test_every_command_reports_the_certificate_defect(start_redis, tmp_path, sqlite_url):
    (tmp_path / "1.jpg").write_bytes(make_jpeg(0, 200))
    with Deployment(tmp_path, sqlite_url, start_redis("no key usage").url) as service:
        status = json.loads(service.run("status", "--json", check=False).stdout)
        assert status["causes"] == ["broker"]
        assert NO_KEY_USAGE in status["problems"][0]
        assert NO_KEY_USAGE in service.run("submit", tmp_path / "1.jpg", check=False).stderr

        for command in (["orchestrate"], ["worker", "--queues=fusion", "--concurrency=1"]):
            process = service.start(*command)
            log_line = re.compile(f'"pid": {process.pid},.*{NO_KEY_USAGE}')
            wait_until(lambda log_line=log_line: log_line.search(service.read_log()), timeout_s=120)
            # It keeps retrying, so a replaced certificate needs no restart.
            assert process.poll() is None
