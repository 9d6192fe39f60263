"""Graders' decisions as a labelled set, for `tune` and `train`.

An approved photograph's original bytes are deleted, so each image is the enlarged crop that the
grader saw. It has no header, and no pixels outside the camera's field, where names are printed.
"""

import csv
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from opticdisc.orchestrator.export.masks import encode_mask_png
from opticdisc.orchestrator.export.pseudonyms import Pseudonyms
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.method_names import CUP_METHOD, PERSON
from opticdisc.shared.domain.records import CROP_SIZE_PX, Contour
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.paths import list_directory
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import decisions, preparations, result_reader
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.preparations import Previews
from opticdisc.workers.prepare.field import Pyramid, find_field, mask_outside

_COLUMNS = (
    *("id", "split", "cup", "cdr", "diagnosis", "eye", "disc_from", "cup_from"),
    *("sampled", "patient"),
)
_TEST_SPLIT_MODULUS = 5
_NAME_PREFIX = "graded"


def export_labels(store: Store, output_directory: Path) -> str:
    """Replace the set in `output_directory`/labels, and return a summary for the user."""
    directory, pseudonyms = output_directory / "labels", Pseudonyms(store.get_secret())
    photograph_ids = decisions.list_approved_photograph_ids(store)
    _delete_labels(directory)
    if not photograph_ids:
        return "There are no labels, since no grader has approved an outline in `opticdisc web`."
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    with store.read() as connection:
        sampled_ids = decisions.get_sampled_photograph_ids(connection)
    rows, redrawn_count, sampled_count = [], 0, 0
    for result, previews in _iter_approved(store, photograph_ids):
        name = pseudonyms.derive_id(_NAME_PREFIX, str(result.photograph_id))
        _write_image_and_mask(directory, name, result, previews)
        # Split by patient, so that a patient's two eyes are never in different splits.
        split_hash = int(pseudonyms.derive_id("split", result.patient_id or name)[-8:], 16)
        is_sampled = result.photograph_id in sampled_ids
        # `tune` reads `train`, and needs all of the sample.
        split = "train" if is_sampled or split_hash % _TEST_SPLIT_MODULUS else "test"
        cdr = "" if result.cdr is None else round(result.cdr, 4)
        # A cup from the network is not a label. Compared with itself it shows no error, and `tune`
        # would shrink the interval to zero.
        is_cup_annotated = result.cup_source not in ("", CUP_METHOD)
        annotations = (int(is_cup_annotated), cdr, "", result.eye)
        redrawn_count += PERSON in (result.method, result.cup_source)
        sampled_count += is_sampled
        sources = (result.method, result.cup_source, int(is_sampled))
        patient = pseudonyms.derive_id("patient", result.patient_id)
        rows.append((name, split, *annotations, *sources, patient))
    with (directory / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_COLUMNS, *sorted(rows)])

    return (
        f"The labelled set is {directory}: {len(rows):,} approved, {redrawn_count:,} of them "
        f"redrawn. `tune` needs 15 from the page's Sample list, and there are {sampled_count:,}."
    )


def _delete_labels(directory: Path) -> None:
    """Delete the previous set, which may include photographs since erased or rejected."""
    paths = [*list_directory(directory / "images"), *list_directory(directory / "masks")]
    own_paths = [path for path in paths if path.name.startswith(f"{_NAME_PREFIX}-")]
    if any(not path.name.startswith(".") for path in {*paths} - {*own_paths}):
        raise OpticDiscError(f"{directory} holds another labelled set. Give another --out.")
    for path in (*own_paths, directory / "labels.csv"):
        path.unlink(missing_ok=True)


def _iter_approved(
    store: Store, photograph_ids: list[int]
) -> Iterator[tuple[PhotographResult, Previews]]:
    for photograph_id in photograph_ids:
        with store.read() as connection:
            previews = preparations.get_photograph_previews(connection, photograph_id)
            result = result_reader.get_results(connection, [photograph_id]).get(photograph_id)
        has_crop = previews and previews.transform
        if previews and has_crop and result and result.person and result.disc is not None:
            yield result, previews


def _write_image_and_mask(
    directory: Path, name: str, result: PhotographResult, previews: Previews
) -> None:
    assert result.disc is not None
    assert previews.detail_jpeg is not None
    assert previews.transform is not None
    rgb, preview = (
        read_photograph(data).rgb for data in (previews.detail_jpeg, previews.preview_jpeg)
    )
    side_px, transform = len(rgb), previews.transform

    def to_image_coordinates(contour: Contour) -> Contour:
        return (transform.to_crop(contour) + 0.5) * (side_px / CROP_SIZE_PX) - 0.5

    jpeg = previews.detail_jpeg
    if (field := find_field(Pyramid(preview))) is not None:
        field = (field + 0.5) * ((result.width_px or 0) / preview.shape[1]) - 0.5
        field_mask = geometry.fill_contour(to_image_coordinates(field), (side_px, side_px))
        if not np.all(field_mask):
            bgr = cv2.cvtColor(mask_outside(rgb, field_mask), cv2.COLOR_RGB2BGR)
            jpeg = cv2.imencode(".jpg", bgr)[1].tobytes()
    cup = None if result.cup_in_disc is None else to_image_coordinates(result.cup_in_disc)
    mask = encode_mask_png(side_px, side_px, to_image_coordinates(result.disc), cup)
    (directory / "images" / f"{name}.jpg").write_bytes(jpeg)
    (directory / "masks" / f"{name}.png").write_bytes(mask)
