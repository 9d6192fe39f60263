"""`opticdisc reprocess`: synthetic results simulate an old model, which the real one replaces."""

import pytest

from opticdisc.orchestrator.rerun import reprocess
from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import policies, schema
from opticdisc.shared.store.bulk import Selection
from opticdisc.shared.store.database import get_run_store_url, open_store
from opticdisc.workers.models import get_model_version
from tests.helpers import factories
from tests.helpers.deployment import Deployment, read_results
from tests.helpers.factories import (
    SYNTHETIC_MODEL_VERSION,
    count_rows,
    make_policy_toml,
    read_result_rows,
    run_cli_on_store,
)

REPROCESS_EHT = ("reprocess", "--method", "eht")


def populate_store(store):
    policies.activate_policy(
        store, parse_policy(make_policy_toml(threshold=0, order=("eht",)), "eht-alone")
    )
    factories.add_photographs(store, 3)
    factories.add_photographs(store, 2, first_seed=3, source="watch")
    factories.mark_ungradable(store, 1)


def read_model_versions(store):
    return [row["model_version"] for row in read_result_rows(store).values()]


def test_run_directory_is_reprocessed_locally_and_mixed_versions_are_reported(tmp_path):
    with open_store(get_run_store_url(tmp_path)) as store:
        populate_store(store)
        run_options, new_version = ("--run", tmp_path), get_model_version("eht")
        with store.write() as connection:
            update = schema.segmentations.update().where(schema.segmentations.c.method == "eht")
            connection.execute(update.values(model_version="eht-old"))

        assert "4 photographs to run" in run_cli_on_store(
            None, *REPROCESS_EHT, *run_options, "--dry-run"
        )
        assert count_rows(store, schema.jobs) == 0

        run_cli_on_store(None, *REPROCESS_EHT, *run_options, "--source", "watch")
        assert read_model_versions(store) == ["", "eht-old", "eht-old", new_version, new_version]
        assert "mix model versions" in run_cli_on_store(
            None, "export", *run_options, "--out", tmp_path
        )

        assert "CDR changes: 2 (100.0%)" in run_cli_on_store(None, *REPROCESS_EHT, *run_options)
        assert [row["model_version"] for row in read_results(tmp_path).values()] == [
            "",
            *[new_version] * 4,
        ]
        assert "No photograph needs" in run_cli_on_store(None, *REPROCESS_EHT, *run_options)
        assert count_rows(store, schema.segmentations) == 5 * 4 + 4


def test_workers_reprocess_in_batches_and_old_results_are_kept(
    tmp_path, postgres_url, broker_url, monkeypatch
):
    monkeypatch.setattr(reprocess, "_BATCH_SIZE", 1)
    monkeypatch.setattr(reprocess, "_MAX_QUEUED", 2)
    with Deployment(tmp_path, postgres_url, broker_url) as service:
        store = service.store
        service.start("worker", "--queues", "eht,fusion", "--concurrency", "1")
        populate_store(store)
        # The state after an interrupted command: a pending job that is in no queue.
        job_options = {"method": "eht", "selection": Selection(), "model_version": None}
        next(reprocess.ReprocessingJob(store=store, **job_options).enqueue_batches())

        output = run_cli_on_store(store, *REPROCESS_EHT, OPTICDISC_BROKER_URL=broker_url)

        assert "this machine" not in output
        assert "CDR changes: 4" in output
        assert read_model_versions(store) == ["", *[get_model_version("eht")] * 4]
        assert read_result_rows(store)[1]["reviewed_by"] == "Ada"
        assert (
            service.count_rows(
                schema.segmentations,
                schema.segmentations.c.model_version == SYNTHETIC_MODEL_VERSION,
            )
            == 20
        )
        assert (count_rows(store, schema.segmentations), count_rows(store, schema.jobs)) == (24, 0)


def test_run_store_given_by_url_is_reprocessed_locally(sqlite_url, broker_url):
    with open_store(sqlite_url) as store:
        factories.add_photographs(store, 1, source="run")

        run_cli_on_store(store, *REPROCESS_EHT, OPTICDISC_BROKER_URL=broker_url)

        assert count_rows(store, schema.segmentations) == 5


def test_reprocess_fails_when_results_have_unexpected_model_version(sqlite_url, monkeypatch):
    # The worker process does not see this patch, like a worker that was not restarted.
    monkeypatch.setattr("opticdisc.workers.models.get_model_version", lambda *_: "eht-retrained")
    with open_store(sqlite_url) as store:
        populate_store(store)

        with pytest.raises(OpticDiscError, match="no result by eht-retrained for 4 photographs"):
            run_cli_on_store(store, *REPROCESS_EHT)

        assert read_model_versions(store) == ["", *[get_model_version("eht")] * 4]


def test_unknown_method_is_rejected():
    with pytest.raises(OpticDiscError, match="unknown method 'hough'"):
        run_cli_on_store(None, "reprocess", "--method", "hough")
