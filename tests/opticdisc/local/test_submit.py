from unittest.mock import Mock

import pytest

from opticdisc.local.submit import Submitter
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.connection import BrokerTlsError


@pytest.mark.parametrize(
    ("error", "expected_warning"),
    [
        (BrokerTlsError("The certificate has expired."), "The certificate has expired."),
        (OSError(), "The broker is down. The photographs are stored, and wait for it."),
    ],
)
def test_a_broker_failure_is_reported_once_with_its_cause(monkeypatch, error, expected_warning):
    monkeypatch.setattr(heartbeats, "connect_to_redis", Mock(side_effect=error))
    warnings = []
    submitter = Submitter(Mock(), Mock(), warnings.append)

    assert submitter.check_workers() == submitter.check_workers() == []
    assert warnings == [expected_warning]
