"""The Python API, as a researcher uses it."""

import itertools
import pickle
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pandas as pd
import psutil
import pytest

import opticdisc
from opticdisc.shared.domain import geometry
from tests.helpers.photographs import encode_image, make_jpeg, make_photograph, write_photographs


@pytest.fixture(scope="module")
def result():
    return opticdisc.analyse(make_jpeg(0), eye="os")


def make_mask():
    disc, cup = (
        geometry.fill_contour(geometry.make_ellipse(centre, radius), (200, 300))
        for centre, radius in (((150.5, 100.5), 60), ((160.5, 100.5), 30))
    )
    return disc * np.uint8(128) + cup * np.uint8(127)


def test_a_directory_gives_ordered_rows_despite_invalid_files(tmp_path, result):
    paths = write_photographs(tmp_path / "a", 2)
    (tmp_path / "a" / "00000x.jpg").write_bytes(make_jpeg(0)[:3000])
    sources = [tmp_path / "a", tmp_path / "gone.jpg", make_photograph(1), str(paths[0])]

    table = pd.DataFrame(opticdisc.analyse_many(sources, eye=["L", None, np.nan, "", "OD", "R"]))

    names = ["00000.jpg", "00000x.jpg", "00001.jpg", str(tmp_path / "gone.jpg"), "", str(paths[0])]
    assert list(table.file) == names
    assert list(table.columns) == ["file", "folder", *result]
    assert list(table.status == "failed") == [False, True, False, True, False, False]
    assert list(table.eye) == ["L", "", "", "", "R", "R"]
    assert table.cdr[0] == table.cdr[5] == result.cdr


def test_the_pool_reads_infinite_input_lazily_survives_a_crash_and_stops_on_close(result):
    counter, before = itertools.count(), set(psutil.Process().children())
    results = opticdisc.analyse_many(
        (make_jpeg(next(counter) % 2) for _ in itertools.count()), jobs=2
    )

    first = list(itertools.islice(results, 4))
    children = set(psutil.Process().children()) - before
    workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    workers[0].kill()
    later = list(itertools.islice(results, 16))
    results.close()

    assert [item.cdr == result.cdr for item in first] == [True, False, True, False]
    assert sum(item.status == "failed" for item in later) == 1
    assert next(counter) < 35
    assert not workers[1].is_running()


def test_a_script_needs_no_main_guard(tmp_path):
    (path,) = write_photographs(tmp_path, 1)
    (tmp_path / "script.py").write_text(
        "import opticdisc\n"
        "print('once')\n"
        f"for one in opticdisc.analyse_many(iter([{path.name!r}] * 2), jobs=2):\n"
        "    print(one.file, one.cdr > 0)\n"
    )

    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)

    assert process.stdout.decode().splitlines() == ["once", "00000.jpg True", "00000.jpg True"]
    assert not process.stderr


@pytest.mark.parametrize(
    ("call", "error", "expected_message"),
    [
        (lambda: opticdisc.analyse(["a.jpg"]), TypeError, "analyse_many"),
        (lambda: opticdisc.analyse(np.array(["a.jpg"])), TypeError, "analyse_many"),
        (lambda: opticdisc.analyse("."), IsADirectoryError, "analyse_many"),
        (lambda: opticdisc.analyse(b"", eye="both"), ValueError, "write L, R"),
        (lambda: opticdisc.analyse_many("no-such-folder"), FileNotFoundError, "no-such-folder"),
        (lambda: opticdisc.analyse_many([b"", b""], eye=["L"]), ValueError, "fewer"),
        (lambda: opticdisc.analyse_many([b""], eye=["L", "R"]), ValueError, "more"),
        (lambda: opticdisc.analyse_many([b""], policy="x"), opticdisc.OpticDiscError, "no policy"),
        (lambda: opticdisc.measure(255 - make_mask()), opticdisc.OpticDiscError, "inverted"),
        (lambda: opticdisc.measure(0 * make_mask()), opticdisc.OpticDiscError, "empty"),
        (lambda: opticdisc.measure(np.tile(make_mask(), 2)), opticdisc.OpticDiscError, "pieces"),
        (lambda: opticdisc.measure(make_mask() * np.uint8(255)), opticdisc.OpticDiscError, "surr"),
    ],
)
def test_an_invalid_call_fails_immediately_and_names_the_cause(call, error, expected_message):
    with pytest.raises(error, match=expected_message):
        call()


@pytest.mark.parametrize(
    "convert_mask",
    [
        lambda mask: mask,
        lambda mask: mask / 255,
        lambda mask: mask.astype(int) // 127,
        lambda mask: np.dstack([mask] * 3),
        lambda mask: encode_image(mask, "PNG"),
        lambda mask: encode_image(mask, "JPEG"),
    ],
)
def test_a_mask_gives_the_same_measures_in_any_format(convert_mask):
    actual = opticdisc.measure(convert_mask(make_mask()), eye="R")

    assert actual["cdr"] == 0.5
    assert actual["rim_to_disc_min"] == pytest.approx(20 / 120, abs=0.01)
    assert actual["rim_min_angle_deg"] == pytest.approx(180, abs=20)


def test_a_mask_with_one_label_is_a_disc_without_a_cup():
    actual = opticdisc.measure(make_mask() > 0)

    assert (actual["disc_height_px"], actual["cdr"], actual["rim_to_disc_min"]) == (120, None, None)


def test_the_mask_of_a_result_reproduces_its_measures(result):
    actual, profile = opticdisc.measure(result.mask(), eye="L"), result.rim_profile()

    assert actual.keys() < result.keys()
    for name in ("cdr", "cdr_area", "rim_to_disc_min"):
        assert actual[name] == pytest.approx(result[name], abs=0.02)
    assert min(profile.values()) == pytest.approx(result.rim_to_disc_min, abs=1e-4)
    assert opticdisc.rim_profile(result.mask(), eye="L") == pytest.approx(profile, abs=0.02)


def test_a_cup_may_be_an_array(result):
    cup = geometry.make_ellipse((result.disc_x_px, result.disc_y_px), 15)

    actual = opticdisc.analyse(make_jpeg(0), cup=geometry.fill_contour(cup, (640, 640)))

    assert actual.cup_source == "supplied"
    assert actual.cup_height_px == pytest.approx(30, abs=1)


def test_a_result_renders_as_html_and_escapes_the_file_name(result):
    (missing,) = opticdisc.analyse_many(["<b>.jpg"])
    copy = pickle.loads(pickle.dumps(result))

    red, _, blue = copy.overlay().astype(int).transpose(2, 0, 1)
    assert 0.001 < np.mean(blue > red + 30) < 0.05, "the contours are blue, and the retina red"
    assert "<img" in copy._repr_html_()
    assert missing.overlay() is None
    assert "&lt;b&gt;.jpg" in missing._repr_html_()
    assert opticdisc.__version__ == version("opticdisc")
