"""Times the lists, their pages and tables, `sheet`, and image registration, in CPU time.

    python -m benchmarks.lists --photographs 1000 100000

Every patient has two visits with both eyes. Pages are requested from the application in-process,
and the baseline is a static file. Image registration is timed on a separate store with previews.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks import filling
from benchmarks.commands import COLUMNS, REFRESH_SUMMARIES, measure_cost_cells, print_row
from benchmarks.meter import OPTICDISC
from opticdisc.orchestrator.export import writer
from opticdisc.orchestrator.export.patient_tables import PatientTables
from opticdisc.shared.store.database import get_run_store_url, open_store
from tests.helpers import review

_PAGES = (
    "/static/icon.svg",
    *("/patients", "/patients?action=routine", "/patients?order=cdr", "/patients?patient=123"),
    *("/patients?since=2001-01-01", "/patients?capacity=90%25"),
    *("/patients?referral=open", "/overdue", "/overdue?action=routine", "/retakes", "/unassigned"),
    *("/visits", "/visits?action=refer", "/visits?order=cdr", "/visits?since=2001-01-01"),
    *("/api/patients", "/api/overdue", "/api/retakes", "/api/visits"),
    *("/eyes", "/eyes?order=cdr", "/eyes?flag=borderline", "/eyes?change=larger"),
    *("/patient?patient_id=P0000010", "/api/referral?patient_id=P0000010"),
)


def measure_cpu_s(action):
    started_s = time.process_time()
    action()
    return time.process_time() - started_s


def time_export(store, output_directory):
    """No image is rendered, so the tables' fraction of the CPU time is an upper bound."""
    table_cpu_s = []

    def write_timed(*arguments, write_tables=PatientTables.write_tables):
        started_s = time.process_time()
        table_statistics = write_tables(*arguments)
        table_cpu_s.append(time.process_time() - started_s)
        return table_statistics

    with patch.object(PatientTables, "write_tables", write_timed):
        total_s = measure_cpu_s(
            lambda: writer.export_results(store, output_directory, lambda _: None)
        )
    print(
        f"export: {total_s:.2f} s, of which eyes.csv and patients.csv take {table_cpu_s[0]:.2f} s"
    )
    print(f"  they add {table_cpu_s[0] / (total_s - table_cpu_s[0]):.0%}")


@contextmanager
def create_and_time_store(count, *, with_previews=False):
    with (
        tempfile.TemporaryDirectory() as directory,
        open_store(get_run_store_url(Path(directory))) as store,
    ):
        filling.seed_store(store)
        filling.fill_store(
            store, count - filling.TEMPLATE_COUNT, with_previews=with_previews, returning=True
        )
        print()
        print_row(f"{count:,} photographs{', with pictures' * with_previews}", COLUMNS)
        print_row(
            "making every patient's rows", measure_cost_cells(*REFRESH_SUMMARIES, store=store)
        )
        sheet_arguments = ("sheet", "P0000010", "--out", Path(directory, "sheet.html"))
        print_row("sheet", measure_cost_cells(*OPTICDISC, *sheet_arguments, store=store))
        yield store, Path(directory)


def time_pages(store):
    client = review.create_client(store)

    def print_time(path, repeats):
        times_s = [
            measure_cpu_s(lambda: client.get(path).raise_for_status()) for _ in range(repeats)
        ]
        print(f"{path:36}{1000 * statistics.median(times_s):6.0f} ms", flush=True)

    for path in _PAGES:
        print_time(path, 5)
    last_day = client.get("/api/visits?limit=1").json()["results"][0]["date"]
    print_time(f"/visits?day={last_day}", 5)
    for path in ("/patients.csv", "/visits.csv", "/eyes.csv"):
        print_time(path, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photographs", type=int, nargs="*", default=[1000, 100_000], metavar="N")
    parser.add_argument("--aligned", type=int, nargs="*", default=[100, 1000], metavar="N")
    options = parser.parse_args()
    for count in options.photographs:
        with create_and_time_store(count) as (store, output_directory):
            time_pages(store)
            time_export(store, output_directory)
    for count in options.aligned:
        with create_and_time_store(count, with_previews=True):
            pass


if __name__ == "__main__":
    main()
