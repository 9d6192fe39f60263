"""Upgrading the rows of release 0.1.0, and adding the later measures to them."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa

import opticdisc
from opticdisc import migrations
from opticdisc.shared.images.stored_crop import decode_crop
from opticdisc.shared.store.database import Store
from tests.helpers.local import read_results_csv, run_cli
from tests.helpers.photographs import make_jpeg

RELEASED_STORE = Path(__file__).parents[2] / "stores" / "0.1.0" / "opticdisc.db.gz"


def test_export_adds_the_rim_and_reprocess_adds_laterality_and_quality(tmp_path):
    (tmp_path / "opticdisc.db").write_bytes(gzip.decompress(RELEASED_STORE.read_bytes()))
    expected = opticdisc.analyse(make_jpeg(0))

    run_cli("export", "--out", tmp_path)
    exported = read_results_csv(tmp_path)[0]
    run_cli("reprocess", "--method", "net", "--run", tmp_path)
    reprocessed = read_results_csv(tmp_path)[0]

    assert 0 < float(exported["rim_to_disc_min"]) < 0.5
    assert exported["fovea_x_px"] == exported["eye_seen"] == ""
    assert reprocessed["eye_seen"] == expected.eye_seen == "L"
    assert float(reprocessed["quality"]) == pytest.approx(expected.quality, abs=0.1)
    assert reprocessed["fovea_x_px"] == reprocessed["fovea_y_px"] == ""


def test_run_recommends_reprocess_until_results_are_current(tmp_path):
    output_directory, input_directory = tmp_path / "out", tmp_path / "photographs"
    for directory in (output_directory, input_directory):
        directory.mkdir()
    (output_directory / "opticdisc.db").write_bytes(gzip.decompress(RELEASED_STORE.read_bytes()))
    (input_directory / "new.jpg").write_bytes(make_jpeg(7))

    before = run_cli("run", input_directory, "--out", output_directory)
    run_cli("reprocess", "--method", "net", "--run", output_directory)
    after = run_cli("run", input_directory, "--out", output_directory)

    assert "reprocess --method net" in before
    assert "opticdisc reprocess" not in after


def test_revision_0010_converts_raw_crops_and_moves_the_fovea(database_url):
    rgb = np.random.default_rng(0).integers(0, 256, (192, 192, 3), np.uint8)
    # More than one page. The last photograph was prepared again, and has a fovea of its own.
    ids, own_signals = range(1, 204), {"macula_x": -1.0, "fovea_x_px": None, "fovea_y_px": None}
    old_crop = {"crop_picture": rgb.tobytes(), "signals": {"sharpness": 0.5}}
    image = {"width_px": 9, "height_px": 9, "preview_jpeg": b""}
    result = {"method": "net", "created_at": 0}
    rows_by_table = {
        "photographs": [{"id": id_, "identity": str(id_), "arrived_at": 0} for id_ in ids],
        "preparations": [
            *({"photograph_id": id_, **image, **old_crop} for id_ in ids[:-1]),
            {"photograph_id": ids[-1], **image, "crop_picture": None, "signals": own_signals},
        ],
        "decisions": [{"id": 7, "photograph_id": ids[-1], "created_at": 0, "status": "review"}],
        "earlier_crops": [{"decision_id": 7, **old_crop}],
        "results": [
            {"photograph_id": id_, **result, "signals": {"quality": 1.0, **fovea}}
            for id_ in ids[1:]
            for fovea in (
                {"preview_macula_x": 0.1},
                {"preview_macula_x": 0.9, "fovea_x_px": id_, "fovea_y_px": 2.0},
            )
        ],
    }
    with Store(database_url, binary=False) as store, store.write() as connection:
        migrations.upgrade(connection, "0009")
        metadata = sa.MetaData()
        metadata.reflect(connection)
        for name, rows in rows_by_table.items():
            connection.execute(metadata.tables[name].insert(), rows)

        migrations.upgrade(connection, "0010")

        (*preparations, prepared_again), earlier_crops, results = (
            connection.execute(table.select().order_by(*table.primary_key)).all()
            for table in map(metadata.tables.get, ("preparations", "earlier_crops", "results"))
        )

    crops = [*preparations, *earlier_crops]
    assert all(np.array_equal(decode_crop(row.crop_picture), rgb) for row in crops)
    assert [row.signals for row in crops] == [{"sharpness": 0.5}] + [
        {"sharpness": 0.5, "macula_x": 0.9, "fovea_x_px": id_, "fovea_y_px": 2.0} for id_ in ids[1:]
    ]
    assert (prepared_again.crop_picture, prepared_again.signals) == (None, own_signals)
    assert all(row.signals == {"quality": 1.0} for row in results)
