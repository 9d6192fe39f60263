"""Times `opticdisc migrate` on a store of 0.1.0, which is at revision 0002.

    python -m benchmarks.migrating --photographs 1000 100000

The photographs are DICOM, four per patient. Their images and contours are omitted, since
the upgrade does not read them.
"""

import argparse
import hashlib
import json
import tempfile
from datetime import date, timedelta

import sqlalchemy as sa

from benchmarks.commands import COLUMNS, measure_cost_cells, print_row
from benchmarks.meter import OPTICDISC
from opticdisc import migrations
from opticdisc.shared.broker.steps import split_into_chunks
from opticdisc.shared.store.database import Store
from tests.helpers.servers import Postgres

_BATCH_SIZE = 5000
# With these, a header is about as long as a camera's.
_OTHER_ATTRIBUTES = {f"Attribute{number}": "1.2.840.10008." * 2 for number in range(12)}


def build_rows(number):
    """Return one photograph's row in each table."""
    patient_id, eye = f"P{number // 4:07}", "LR"[number % 2]
    acquisition_date = date(2020, 1, 1) + timedelta(number // 4 % 1000 + number // 2 % 2 * 365)
    sha256 = hashlib.sha256(str(number).encode()).hexdigest()
    header = {"PatientID": patient_id, "PatientName": f"Name^{patient_id}", **_OTHER_ATTRIBUTES}
    arrival_columns = {"id": number, "arrived_at": 1.7e9 + number, "source": "dicom"}
    foreign_key = {"photograph_id": number}
    photograph = {
        "identity": hashlib.sha256(
            f"{sha256}\n{patient_id}\n{eye}\n{acquisition_date}".encode()
        ).hexdigest()[:32],
        "patient_id": patient_id,
        "patient_name": header["PatientName"],
        "eye": eye,
        "taken_on": acquisition_date,
        "dicom_json": json.dumps(header),
    }
    return {
        "photographs": arrival_columns | photograph,
        "files": arrival_columns
        | foreign_key
        | {"origin": "CAMERA", "path": f"{number}.dcm", "sha256": sha256},
        "decisions": foreign_key | {"id": number, "created_at": 1.7e9, "status": "measured"},
        "outcomes": foreign_key | {"decision_id": number, "status": "measured"},
    }


def fill_store(store, count):
    with store.write() as connection:
        migrations.upgrade(connection, "0002")
        released_schema = sa.MetaData()
        released_schema.reflect(connection)
        for batch in split_into_chunks(map(build_rows, range(1, count + 1)), _BATCH_SIZE):
            for name in batch[0]:
                connection.execute(
                    released_schema.tables[name].insert(), [rows[name] for rows in batch]
                )
    if not store.is_sqlite:
        with store.read() as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photographs", type=int, nargs="+", default=[1000, 100_000], metavar="N")
    counts = parser.parse_args().photographs
    print_row("", COLUMNS)
    with tempfile.TemporaryDirectory() as directory, Postgres(durable=True) as server:
        for count in counts:
            for url in (f"sqlite:///{directory}/{count}.db", server.create_database()):
                with Store(url, binary=False) as store:
                    fill_store(store, count)
                    cells = measure_cost_cells(*OPTICDISC, "migrate", store=store)
                    print_row(f"{store.engine.dialect.name}, {count:,}", cells)


if __name__ == "__main__":
    main()
