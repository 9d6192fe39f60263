"""Unusual states give a message that names their cause, and no traceback."""

import errno
import os
from dataclasses import replace
from pathlib import Path

import pytest
from sqlalchemy.exc import DatabaseError

from opticdisc.local.errors import describe_error
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings, load_settings
from opticdisc.shared.store.database import open_store
from opticdisc.workers import tasks
from opticdisc.workers.models import ModelError
from tests.helpers import factories
from tests.helpers.local import run_cli


def test_empty_up_json_selects_the_default_store(tmp_path):
    (tmp_path / "up.json").touch()

    settings = Settings(home=tmp_path)

    assert settings.database_url == settings.default_database_url


@pytest.mark.parametrize(
    "content", [b'{"database_url": "sq', b"[]", b"\xff", b'{"database_url": 1, "broker_url": 2}']
)
def test_damaged_up_json_is_named(tmp_path, monkeypatch, content):
    (tmp_path / "up.json").write_bytes(content)
    monkeypatch.setenv("OPTICDISC_HOME", str(tmp_path))

    with pytest.raises(OpticDiscError, match=r"up\.json is damaged"):
        load_settings()


def test_damaged_run_store_does_not_blame_a_setting(tmp_path):
    (tmp_path / "opticdisc.db").write_text("not a store" * 100)

    with pytest.raises(DatabaseError) as error:
        run_cli("link", tmp_path)

    assert "file is not a database" in describe_error(error.value)
    assert "OPTICDISC_DATABASE_URL" not in describe_error(error.value)


def test_explain_gives_the_reason_if_no_disc_can_be_made_out(sqlite_url, tmp_path, monkeypatch):
    make_prepared, make_segmentation = factories._make_prepared, factories._make_segmentation

    def make_unclear_prepared(seed):
        return replace(make_prepared(seed), signals={"hard_to_find": 1})

    def make_unclear_segmentation(*arguments):
        segmentation = make_segmentation(*arguments)
        return replace(segmentation, confidence=1.0, signals={"clarity": 0})

    monkeypatch.setattr(factories, "_make_prepared", make_unclear_prepared)
    monkeypatch.setattr(factories, "_make_segmentation", make_unclear_segmentation)
    with open_store(sqlite_url) as store:
        factories.add_photographs(store, 1)
        output = factories.run_cli_on_store(store, "explain", "id:1", "--out", tmp_path / "a.png")

    assert "No outline was chosen: no optic disc can be made out" in output
    assert "not used" in output
    assert "below its threshold" not in output


def test_inaccessible_models_are_a_model_error(monkeypatch):
    def raise_stale_handle(_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(tasks, "path_exists", raise_stale_handle)
    config = tasks._WorkerConfig(settings=Settings(), worker_name="all", model_files=[Path("net")])

    with pytest.raises(ModelError, match=os.strerror(errno.ESTALE)):
        config.check_models()
