"""Fills a store with varied copies of a few measured photographs, for the benchmarks.

    python -m benchmarks.filling sqlite:///big.db 100000

The copies' evidence is jittered and then decided by the real cascade. To save disk space they have
no crop, coarse outlines and, without --pictures, no preview. On PostgreSQL it requires a superuser.
"""

import argparse
import json
import time
from datetime import UTC, datetime

import numpy as np
import sqlalchemy as sa

from opticdisc.orchestrator.intake.incoming import DICOM, SUBMIT, WATCH, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.shared.broker.steps import STEPS
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.feature_matrix import FeatureMatrix
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import bulk, policies, schema
from opticdisc.shared.store.database import open_store
from opticdisc.shared.store.segmentations import register_feature_names
from opticdisc.workers.stages.driver import StageRunner
from tests.helpers import photographs

TEMPLATE_COUNT = 12
_BATCH_SIZE = 10_000
_YEAR_S = 365 * 86_400
_TABLES_WITH_SERIAL_ID = (
    "visits",
    "eyes",
    "photographs",
    "files",
    "results",
    "evidence",
    "decisions",
)
_JITTERED_PREFIXES = ("confidence.", "cdr.", "overlap.")


def fill_store(store, count, *, with_previews=False, returning=False):
    """Add `count` photographs, which arrived over the last year, four per patient.

    The four are taken at one visit or, if patients are `returning`, at two half a year apart.
    """

    def get_patient_number(number):
        return (number - TEMPLATE_COUNT) % (count // 4 * 2) // 2 if returning else number // 4

    templates = _load_templates(store, with_previews)
    policy = policies.get_active_policy(store)
    policy_id = policies.register_policy(store, policy)
    random = np.random.default_rng(0)
    arrival_times = time.time() - _YEAR_S * np.linspace(1, 0, count)
    ids_by_key = {}
    for start in range(0, count, _BATCH_SIZE):
        with store.write() as connection:
            batch = _RowBatch(connection, arrival_times[start : start + _BATCH_SIZE], ids_by_key)
            batch.copy_templates(templates, get_patient_number)
            batch.add_decisions(templates, policy, policy_id, random)
            batch.insert_rows()
    with store.read() as connection:
        # In a real store, autovacuum and checkpoints would already have run.
        sqlite_statements = ["PRAGMA wal_checkpoint(TRUNCATE)"]
        for statement in sqlite_statements if store.is_sqlite else ["VACUUM ANALYZE", "CHECKPOINT"]:
            connection.exec_driver_sql(statement)


def _load_templates(store, with_previews):
    """Return the first photographs' evidence, and their rows as database driver parameters."""
    batches = bulk.get_fusion_inputs(store, range(1, TEMPLATE_COUNT + 1), bulk.Selection(), 0)
    decision_batch, evidence = max(batches, key=lambda pair: len(pair[0]))
    ids = decision_batch.photograph_id.tolist()
    with store.read() as connection:
        preparations_query = schema.preparations.select().where(
            schema.preparations.c.photograph_id.in_(ids)
        )
        preparations = {
            row.photograph_id: row._asdict() for row in connection.execute(preparations_query)
        }
        results_query = schema.segmentations.select().where(
            schema.segmentations.c.photograph_id.in_(ids)
        )
        results = {photograph_id: {} for photograph_id in ids}
        for row in connection.execute(results_query.order_by(schema.segmentations.c.id)):
            results[row.photograph_id][row.method] = row
    omitted_images = {"crop_picture": None} | (
        {} if with_previews else {"preview_jpeg": b"", "detail_jpeg": None}
    )
    rows = [
        (
            _to_driver_row(preparations[photograph_id] | omitted_images),
            [_to_driver_row(row._asdict()) for row in results[photograph_id].values()],
        )
        for photograph_id in ids
    ]
    return evidence, register_feature_names(store, evidence.feature_names), rows


def _to_driver_row(row):
    def to_driver_value(value):
        if isinstance(value, np.ndarray):
            return value[:: max(1, len(value) // 16)].tobytes()
        if isinstance(value, dict):
            return json.dumps(schema.FeaturesType().process_bind_param(value, None))
        return value

    return {name: to_driver_value(value) for name, value in row.items()}


class _RowBatch:
    def __init__(self, connection, arrival_times, ids_by_key):
        # The ids of the patients, visits and eyes that were added so far.
        self.ids_by_key = ids_by_key
        self.connection, self.arrival_times = connection, arrival_times.tolist()
        self.rows = {
            name: [] for name in ("patients", *_TABLES_WITH_SERIAL_ID, "preparations", "outcomes")
        }
        self.last_ids = {
            name: connection.scalar(sa.select(sa.func.max(schema.metadata.tables[name].c.id))) or 0
            for name in _TABLES_WITH_SERIAL_ID
        }
        self.newest_result_ids = []

    def add_row(self, table, **row):
        if table in _TABLES_WITH_SERIAL_ID:
            row["id"] = self.last_ids[table] = self.last_ids[table] + 1
        self.rows[table].append(row)
        return row.get("id")

    def get_or_add_eye(self, patient_id, date, laterality):
        if patient_id not in self.ids_by_key:
            self.ids_by_key[patient_id] = self.add_row(
                "patients", id=patient_id, issued_id=patient_id, revision=1
            )
        if (visit := (patient_id, date)) not in self.ids_by_key:
            date_columns = dict.fromkeys(("occasion", "taken_on", "day"), date)
            self.ids_by_key[visit] = self.add_row("visits", patient_id=patient_id, **date_columns)
        if (eye := (*visit, laterality)) not in self.ids_by_key:
            self.ids_by_key[eye] = self.add_row(
                "eyes", visit_id=self.ids_by_key[visit], side=laterality
            )
        return self.ids_by_key[eye]

    def copy_templates(self, templates, get_patient_number):
        for index, arrived_at in enumerate(self.arrival_times):
            number = self.last_ids["photographs"] + 1
            name = f"copy-{number:09}"
            arrival_columns = {
                "source": (WATCH, DICOM, SUBMIT)[number % 3],
                "arrived_at": arrived_at,
            }
            patient_columns = {
                "patient_id": f"P{get_patient_number(number):07}",
                "eye": "LR"[number % 2],
            }
            date = datetime.fromtimestamp(arrived_at, UTC).date().isoformat()
            foreign_key = {"photograph_id": number}
            eye_id = self.get_or_add_eye(
                patient_columns["patient_id"], date, patient_columns["eye"]
            )
            self.add_row(
                "photographs",
                identity=name,
                taken_on=date,
                eye_id=eye_id,
                **arrival_columns,
                **patient_columns,
            )
            self.add_row(
                "files", place=name, path=f"{date}/{name}.jpg", **arrival_columns, **foreign_key
            )
            preparation, results = templates[2][index % len(templates[2])]
            self.add_row("preparations", **preparation | foreign_key)
            self.newest_result_ids.append(
                max(self.add_row("results", **row | foreign_key) for row in results)
            )

    def add_decisions(self, templates, policy, policy_id, random):
        evidence, layout_id, _ = templates
        values = evidence.values[np.arange(len(self.arrival_times)) % len(evidence)]
        is_jittered = [name.startswith(_JITTERED_PREFIXES) for name in evidence.feature_names]
        is_overlap = [name.startswith("overlap.") for name in evidence.feature_names]
        # A tail of difficult photographs spreads the error probability over its whole range.
        difficulty = random.exponential(1, (len(values), 1)) * is_overlap
        odds = np.exp(random.normal(0, 0.5, values.shape) * is_jittered - difficulty)
        values = (values * odds / (1 + values * (odds - 1))).astype("<f4")
        decisions = run_cascade(
            policy, FeatureMatrix(feature_names=evidence.feature_names, values=values)
        )
        names = ("status", "reason", "method", "confidence", "cdr", "cdr_low", "cdr_high")
        columns = {name: getattr(decisions, name) for name in names} | {"doubt": decisions.doubt}
        for index, row in enumerate(
            zip(*(column.tolist() for column in columns.values()), strict=True)
        ):
            decision = {
                name: None if value != value else value
                for name, value in zip(columns, row, strict=True)
            }
            foreign_key = {"photograph_id": self.rows["photographs"][index]["id"]}
            evidence_id = self.add_row(
                "evidence",
                layout_id=layout_id,
                newest_result_id=self.newest_result_ids[index],
                vector=values[index].tobytes(),
                **foreign_key,
            )
            audit_columns = {"created_at": self.arrival_times[index], "policy_id": policy_id}
            decision_id = self.add_row(
                "decisions", evidence_id=evidence_id, **foreign_key, **audit_columns, **decision
            )
            summary = {name: decision[name] for name in ("status", "method")}
            doubt = round(decision["doubt"] or 0.0, 2)
            self.add_row("outcomes", decision_id=decision_id, doubt=doubt, **foreign_key, **summary)

    def insert_rows(self):
        driver = self.connection.connection.driver_connection
        non_empty_tables = [(table, rows) for table, rows in self.rows.items() if rows]
        if self.connection.dialect.name == "sqlite":
            for table, rows in non_empty_tables:
                placeholders = ", ".join("?" * len(rows[0]))
                insert = f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES ({placeholders})"
                driver.executemany(insert, (tuple(row.values()) for row in rows))
            return
        # A replica checks no foreign key.
        driver.execute("SET LOCAL session_replication_role = replica")
        for table, rows in non_empty_tables:
            with driver.cursor().copy(f"COPY {table} ({', '.join(rows[0])}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(tuple(row.values()))
        for table, last_id in self.last_ids.items():
            driver.execute(f"SELECT setval('{table}_id_seq', {last_id})")


def seed_store(store):
    """Measure an empty store's first photographs, with the real models."""
    settings = Settings()
    files = [
        IncomingFile.from_bytes(
            photographs.make_jpeg(index), source=SUBMIT, origin="", path=f"{index}.jpg"
        )
        for index in range(1, TEMPLATE_COUNT + 1)
    ]
    ids = [receipt.photograph_id for receipt in Intake(store, settings).ingest_files(files)]
    stages = StageRunner(store, settings)
    for step in STEPS:
        stages.run_step(step, ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", help="an empty store")
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--pictures", action="store_true", dest="with_previews", help="copy the previews too"
    )
    parser.add_argument("--returning", action="store_true", help="two visits per patient")
    options = parser.parse_args()
    with open_store(options.url) as store:
        seed_store(store)
        fill_store(
            store,
            options.count - TEMPLATE_COUNT,
            with_previews=options.with_previews,
            returning=options.returning,
        )


if __name__ == "__main__":
    main()
