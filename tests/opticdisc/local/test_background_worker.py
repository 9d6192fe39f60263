"""The export of an output directory when its review page stops."""

import signal

import pytest

from opticdisc.local.background_worker import LocalBackgroundWorker
from opticdisc.local.output_directory import is_up_to_date, open_directory_store
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings


@pytest.fixture
def directory_store(tmp_path):
    original_handler = signal.getsignal(signal.SIGHUP)
    with open_directory_store(tmp_path, create=True) as store:
        yield store
    signal.signal(signal.SIGHUP, original_handler)


def test_a_stale_directory_is_exported_with_nothing_on_stderr(directory_store, tmp_path, capfd):
    with LocalBackgroundWorker(directory_store, Settings(), tmp_path):
        pass

    assert is_up_to_date(directory_store, tmp_path)
    assert capfd.readouterr().err == ""


def test_a_failed_export_is_reported_with_its_cause(directory_store, tmp_path):
    (tmp_path / "results.csv.partial").mkdir()

    with (
        pytest.raises(OpticDiscError, match=r"out of date\. Is a directory: .*opticdisc export"),
        LocalBackgroundWorker(directory_store, Settings(), tmp_path),
    ):
        pass

    assert not is_up_to_date(directory_store, tmp_path)
