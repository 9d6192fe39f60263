"""Refreshes the patient summaries in OPTICDISC_DATABASE_URL, as the orchestrator does."""

import os

from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.shared.store.database import open_store

if __name__ == "__main__":
    SummaryRefresher(open_store(os.environ["OPTICDISC_DATABASE_URL"])).refresh_summaries()
