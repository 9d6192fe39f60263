import io
import zlib
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from opticdisc.orchestrator.export import export_index, rendering, results_csv, writer
from opticdisc.orchestrator.export.masks import encode_mask_png
from opticdisc.shared.domain import geometry
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import decisions, schema
from opticdisc.shared.store.database import open_store
from tests.helpers.local import (
    ingest_contents,
    list_file_results,
    read_results_csv,
    run_pending_jobs,
)
from tests.helpers.photographs import make_jpeg


@pytest.fixture
def measured_store(sqlite_url):
    with open_store(sqlite_url) as store:
        ingest_contents(store, make_jpeg(0), make_jpeg(1))
        run_pending_jobs(store)
        yield store


def run_export(store, output_directory):
    return writer.export_results(store, output_directory, partial(rendering.render_images, store))


@given(
    size_px=st.tuples(st.integers(1, 1200), st.integers(1, 900)),
    centre=st.tuples(st.floats(-0.3, 1.3), st.floats(-0.3, 1.3)),
    semi_axes_px=st.tuples(st.floats(1, 400), st.floats(1, 400)),
    cup_fraction=st.none() | st.floats(0.05, 1.2),
)
def test_mask_equals_the_filled_contours(size_px, centre, semi_axes_px, cup_fraction):
    centre_xy_px, shape = np.multiply(centre, size_px) + 0.137, size_px[::-1]
    disc = geometry.make_ellipse(centre_xy_px, semi_axes_px, 0.4)
    expected, cup = geometry.fill_contour(disc, shape) * np.uint8(128), None
    if cup_fraction:
        cup = geometry.make_ellipse(centre_xy_px + 3, np.multiply(semi_axes_px, cup_fraction))
        expected[geometry.fill_contour(cup, shape) & (expected > 0)] = 255

    png = encode_mask_png(*size_px, disc, cup)

    assert np.array_equal(Image.open(io.BytesIO(png)), expected)
    # zlib verifies the checksum, which Pillow ignores.
    stream = png[png.index(b"IDAT") + 4 : png.rindex(b"IEND") - 8]
    assert len(zlib.decompress(stream)) == (size_px[0] + 1) * size_px[1]


@given(st.text() | st.lists(st.sampled_from(["..", "/", ".", "\\", "C:", "a" * 300])).map("".join))
def test_sanitised_path_stays_inside_the_directory(path):
    name = Path(export_index._sanitise_path(path, 200))

    assert name.parts
    assert not name.is_absolute()
    assert ".." not in name.parts
    assert all(len(part.encode()) < 240 for part in name.parts)


def test_millimetre_measures_use_the_spacing_of_each_axis():
    disc = geometry.make_ellipse((200, 200), (40, 50))

    row = results_csv.to_result_row(
        PhotographResult(status="review", drawn_disc=disc, spacing_x_mm=0.02, spacing_y_mm=0.01)
    )

    assert (row["disc_width_mm"], row["disc_height_mm"]) == (1.6, 1.0)
    assert row["cdr"] is row["cup_height_mm"] is None
    assert tuple(row) == results_csv.COLUMNS


def test_export_updates_stale_images_and_removes_orphaned_ones(measured_store, tmp_path):
    run_export(measured_store, tmp_path)
    first, second = (file.result for file in list_file_results(measured_store))
    graded_result = PhotographResult(
        photograph_id=first.photograph_id,
        status="measured",
        person="ann",
        drawn_disc=geometry.make_ellipse((300.5, 300.5), (50, 60)),
    )
    with measured_store.write() as connection:
        decisions.replace_decision(connection, graded_result, expected_id=first.decision_id)
        is_second = schema.photographs.c.id == second.photograph_id
        connection.execute(schema.photographs.delete().where(is_second))

    run_export(measured_store, tmp_path)

    (row,) = read_results_csv(tmp_path)
    assert (row["reviewed_by"], row["disc_height_px"]) == ("ann", "120.0")
    assert np.asarray(Image.open(tmp_path / row["mask"])).any(axis=1).sum() == 120
    assert list(tmp_path.glob("masks/*")) == [tmp_path / row["mask"]]
    assert list(tmp_path.glob("overlays/*")) == [tmp_path / row["overlay"]]


def test_export_reports_mixed_model_versions(measured_store, tmp_path):
    assert run_export(measured_store, tmp_path).mixed_versions == []
    results = schema.segmentations
    with measured_store.write() as connection:
        first_net = results.update().where(results.c.photograph_id == 1, results.c.method == "net")
        connection.execute(first_net.values(model_version="net-00000000"))

    assert "net-00000000" in run_export(measured_store, tmp_path).mixed_versions


def test_concurrent_export_to_one_directory_is_rejected(measured_store, tmp_path):
    with (
        closing(export_index.ExportIndex(tmp_path, "other key")),
        pytest.raises(OpticDiscError, match="wait"),
    ):
        run_export(measured_store, tmp_path)


@pytest.mark.parametrize("depth", [1, 8, 30])
def test_image_path_is_within_the_windows_limit(tmp_path, depth):
    path = "a long folder name/" * depth + "CON./NUL.jpg"
    with closing(export_index.ExportIndex(tmp_path, "key")) as index:
        first, second = index.allocate_names(1, path), index.allocate_names(2, path)

    assert first.overlay.endswith("NUL_.jpg.jpg")
    assert first.overlay.startswith("overlays/a long") or depth > 1
    assert "CON./" not in first.overlay
    assert len(str(tmp_path / second.overlay)) < 260
