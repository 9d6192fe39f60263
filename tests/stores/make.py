"""Make this release's store from the CC0 sample: python -m tests.stores.make

It contains a duplicate, a supplied cup, a grader's decision, an ungradable
photograph, a rejected file, two policies, and pending jobs.
"""

import gzip
import hashlib
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

import opticdisc
from opticdisc.cli.options.stores import dispatch_and_refresh
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.rerun.fuse import apply_policy
from opticdisc.shared.broker.steps import LIVE
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.domain import geometry
from opticdisc.shared.images.cup_masks import read_cup
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import decisions, schema
from opticdisc.shared.store.database import get_run_store_url, open_store
from opticdisc.shared.store.segmentations import NewCup
from tests.helpers.dicom_files import make_jpeg_dicom
from tests.helpers.local import ingest_contents, run_pending_jobs
from tests.helpers.photographs import SIZE_PX, encode_image, make_jpeg


def populate_store(store):
    black_jpeg = encode_image(np.zeros((SIZE_PX, SIZE_PX, 3), np.uint8))
    with_cup, graded, *_ = ingest_contents(
        store, make_jpeg(0), make_jpeg_dicom(1), make_jpeg(0), black_jpeg, b""
    )
    result = opticdisc.analyse(make_jpeg(0))
    cup = geometry.make_ellipse((result.disc_x_px, result.disc_y_px), (15, 15))
    mask = encode_image(geometry.fill_contour(cup, (SIZE_PX, SIZE_PX)) * np.uint8(255), "PNG")
    supplied_cup = NewCup(sha256=hashlib.sha256(mask).hexdigest(), **vars(read_cup(mask)))
    Intake(store, Settings()).supply_cups({with_cup.photograph_id: supplied_cup}, LIVE)
    run_pending_jobs(store)
    for name in ("paper", "default"):
        apply_policy(store, load_policy(name))

    with store.write() as connection:
        query = schema.decisions.select().where(
            schema.decisions.c.photograph_id == graded.photograph_id
        )
        latest_decision = connection.execute(query.order_by(schema.decisions.c.id.desc())).first()
        accepted = PhotographResult(
            photograph_id=graded.photograph_id,
            status="measured",
            person="grader",
            evidence_id=latest_decision.evidence_id,
            method=latest_decision.method,
            cdr=latest_decision.cdr,
        )
        decisions.replace_decision(connection, accepted, expected_id=latest_decision.id)
    ingest_contents(store, make_jpeg(2))


if __name__ == "__main__":
    release_directory = Path(__file__).parent / version("opticdisc")
    release_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        run_directory = Path(name)
        with open_store(get_run_store_url(run_directory)) as store:
            populate_store(store)
            dispatch_and_refresh(store, run_directory)
            with store.read() as connection:
                connection.exec_driver_sql("VACUUM")
        compressed = gzip.compress((run_directory / "opticdisc.db").read_bytes(), mtime=0)
        (release_directory / "opticdisc.db.gz").write_bytes(compressed)
        shutil.copy(run_directory / "results.csv", release_directory)
