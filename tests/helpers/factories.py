"""Factories for measured photographs with seeded random contours and confidences.

Crops and fusion are real. Method results are synthetic, so tests do not depend on model output.
"""

import cv2
import numpy as np
import sqlalchemy as sa

from opticdisc.orchestrator.export.results_csv import to_result_row
from opticdisc.shared.broker.steps import FUSION, Step
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.method_names import CUP_METHOD, METHODS
from opticdisc.shared.domain.records import (
    CROP_SIZE_PX,
    Crop,
    CropTransform,
    PreparedImage,
    Segmentation,
)
from opticdisc.shared.domain.statuses import UNGRADABLE
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import (
    decisions,
    job_queue,
    patients,
    preparations,
    result_reader,
    schema,
    segmentations,
)
from opticdisc.shared.store.photographs import (
    HEADER,
    METADATA_FIELDS,
    MetadataAssertion,
    add_assertions,
    resolve_metadata,
)
from opticdisc.shared.store.preparations import NewPreparation
from opticdisc.shared.store.segmentations import NewSegmentation
from opticdisc.workers.stages.driver import StageRunner
from tests.helpers import local, photographs

SYNTHETIC_MODEL_VERSION = "drawn"
_IMPORT_KEY = "2025-01-01 clinic"
_CROP_SIDE_PX = 150


def add_photographs(store, photograph_count, *, first_seed=0, **columns):
    """Return the new photographs' ids. `columns` are those of `schema.photographs`."""
    with store.write() as connection:
        ids = [
            _insert_photograph(connection, first_seed + index, columns)
            for index in range(photograph_count)
        ]
        job_queue.enqueue_jobs(connection, [Step(photograph_id=id_, name=FUSION) for id_ in ids])
    StageRunner(store, Settings()).run_step(FUSION, ids)
    return ids


def _insert_photograph(connection, seed, columns):
    photograph = {
        "identity": f"drawn-{seed}",
        "source": "submit",
        "import_key": _IMPORT_KEY,
        **columns,
    }
    statement = schema.photographs.insert().returning(schema.photographs.c.id)
    photograph_id = connection.scalar(statement, photograph)
    foreign_key = {"photograph_id": photograph_id}
    metadata = {name: photograph[name] for name in METADATA_FIELDS if name in photograph}
    patients.register_patient(connection, metadata.get("patient_id", ""))
    add_assertions(connection, photograph_id, [MetadataAssertion(HEADER, **metadata)])
    resolve_metadata(connection, photograph_id)
    file = {"path_hash": f"drawn-{seed}", "origin": "/clinic", "path": f"day/{seed:05}.jpg"}
    connection.execute(schema.files.insert(), foreign_key | file | {"source": photograph["source"]})
    size = {"width_px": photographs.SIZE_PX, "height_px": photographs.SIZE_PX}
    preparation = NewPreparation(
        **foreign_key, **size, model_version="", prepared=_make_prepared(seed)
    )
    preparations.save_preparations(connection, [preparation])
    generator = np.random.default_rng(seed)
    for method in METHODS:
        segmentation = _make_segmentation(method, photographs.get_disc_xy_px(seed), generator)
        segmentations.add_segmentations(
            connection,
            method,
            SYNTHETIC_MODEL_VERSION,
            {photograph_id: NewSegmentation(segmentation=segmentation)},
        )
    return photograph_id


def _make_prepared(seed):
    rgb = photographs.make_photograph(seed)
    x_px, y_px = photographs.get_disc_xy_px(seed) - _CROP_SIDE_PX / 2
    scale = _CROP_SIDE_PX / CROP_SIZE_PX
    to_photograph = np.array([[scale, 0, x_px], [0, scale, y_px]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    crop = cv2.warpAffine(rgb, to_photograph, (CROP_SIZE_PX, CROP_SIZE_PX), flags=flags)
    return PreparedImage(
        crop=Crop(
            rgb=crop, transform=CropTransform(origin_x_px=x_px, origin_y_px=y_px, scale=scale)
        ),
        preview_jpeg=photographs.encode_image(rgb),
        detail_jpeg=photographs.encode_image(crop),
        signals={"locator_doubt": 0.02, "sharpness": 0.95},
    )


def _make_segmentation(method, centre_xy_px, generator):
    radius_px = _CROP_SIDE_PX / 4 * generator.uniform(0.95, 1.05)
    disc = geometry.make_ellipse(centre_xy_px + generator.normal(0, 1, 2), radius_px)
    confidence = float(np.float32(generator.uniform(0.05, 0.99)))
    if method != CUP_METHOD:
        return Segmentation(disc=disc, confidence=confidence)
    cup = geometry.make_ellipse(centre_xy_px, radius_px * generator.uniform(0.35, 0.7))
    signals = {"cup_doubt": 0.02, "cup_view_spread": 0.01}
    return Segmentation(disc=disc, cup=cup, confidence=confidence, signals=signals)


def make_policy_toml(*, threshold=0.5, max_risk=1.0, order=("asm", "sc")):
    """Return TOML for a policy that sends nothing to review, or everything if `max_risk` is 0."""
    thresholds = "".join(f"{method} = {threshold}\n" for method in order)
    review = f"max_disc_risk = {max_risk}\nmax_cup_risk = {max_risk}\ncdr_range = [0, 1]"
    header = f'order = {list(order)}\nfallback = "{order[-1]}"'
    return f"{header}\n[thresholds]\n{thresholds}[review]\n{review}\n"


def mark_ungradable(store, photograph_id):
    """Record a grader's decision that the photograph is ungradable."""
    with store.write() as connection:
        current_result = result_reader.get_results(connection, [photograph_id])[photograph_id]
        decision = PhotographResult(photograph_id=photograph_id, status=UNGRADABLE, person="Ada")
        assert decisions.replace_decision(
            connection, decision, expected_id=current_result.decision_id
        )


def read_result_rows(store):
    """Return each photograph's results.csv row, keyed by photograph id."""
    file_results = result_reader.iter_file_results(store)
    return {file.result.photograph_id: to_result_row(file.result) for file in file_results}


def count_rows(store, table):
    with store.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def run_cli_on_store(store, *arguments, **environment):
    """Run `opticdisc` in this process with OPTICDISC_DATABASE_URL set to `store`, if given."""
    environment |= {"OPTICDISC_DATABASE_URL": store.url} if store else {}
    return local.run_cli(*arguments, **environment)
