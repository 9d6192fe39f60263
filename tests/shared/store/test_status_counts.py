"""Status counts after inserts, updates, deletes and a migration."""

from collections import Counter

from opticdisc.orchestrator.rerun.fuse import apply_policy
from opticdisc.shared.decision.policy import parse_policy
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import decisions, job_queue, photographs, policies
from opticdisc.shared.store.database import Store, open_store
from opticdisc.shared.store.schema import files
from tests.helpers import factories
from tests.shared.store.test_store import upgraded_to

_INSERT_SKIPPED_FILE = files.insert().values(status="skipped", arrived_at=0)


def get_counts(store):
    with store.read() as connection:
        return +Counter(job_queue.count_statuses(connection))


def test_counts_reflect_every_change(store):
    policies.activate_policy(store, parse_policy(factories.make_policy_toml()))
    factories.add_photographs(store, 4)
    assert get_counts(store) == {"measured": 4}

    factories.mark_ungradable(store, 1)
    apply_policy(store, parse_policy(factories.make_policy_toml(max_risk=0)))
    assert get_counts(store) == {"ungradable": 1, "review": 3}

    with store.write() as connection:
        photographs.delete_photographs(connection, 1, 2)
        decisions.save_decisions(connection, [PhotographResult.from_crash(3, "fusion", "a test")])
        decisions.clear_current_decision(connection, 4)
        connection.execute(_INSERT_SKIPPED_FILE)
    assert get_counts(store) == {"failed": 1, "skipped": 1}

    with store.write() as connection:
        connection.execute(files.update().filter_by(status="skipped").values(status=None))
    assert get_counts(store) == {"failed": 1}


def test_counts_include_rows_from_before_and_after_a_migration(database_url):
    upgraded_to(database_url, "0002")
    with Store(database_url) as store, store.write() as connection:
        connection.execute(_INSERT_SKIPPED_FILE)

    with open_store(database_url, upgrade=True) as store:
        assert get_counts(store) == {"skipped": 1}
        with store.write() as connection:
            connection.execute(_INSERT_SKIPPED_FILE)
        assert get_counts(store) == {"skipped": 2}
