"""The networks' training loop and their ONNX files."""

import sys

import numpy as np
import pytest

from opticdisc.shared.domain import geometry
from opticdisc.shared.images.decode import read_photograph
from opticdisc.workers.inference import INPUT_SIZE_PX, Network
from opticdisc.workers.methods import net
from opticdisc.workers.models import get_model_path
from opticdisc.workers.training.samples import Annotations, TrainingSample, create_sample
from tests.helpers.photographs import get_disc_xy_px, make_jpeg

torch = pytest.importorskip("torch")

import onnx  # noqa: E402

from opticdisc.workers.training import loop, network  # noqa: E402


def load_model(path):
    model = network.SegmentationNetwork(map_count=2, summary_count=len(net.SUMMARY_NAMES))
    network.load_onnx(model, path)
    return model


@pytest.fixture(scope="module")
def exported_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "net.onnx"
    network.save_onnx(load_model(get_model_path("net")), path, net.SUMMARY_NAMES)
    return path


def test_exported_network_gives_the_outputs_of_the_shipped_file(exported_path):
    rgb = np.random.default_rng(0).integers(256, size=(INPUT_SIZE_PX, INPUT_SIZE_PX, 3), dtype="u1")

    maps, summary = Network(exported_path).run_inference(rgb)

    expected_maps, expected_summary = Network(get_model_path("net")).run_inference(rgb)
    np.testing.assert_allclose(maps, expected_maps, atol=1e-3)
    assert summary == pytest.approx(expected_summary, abs=1e-4)


def test_exported_file_restores_every_weight(exported_path):
    actual, expected = (load_model(path) for path in (exported_path, get_model_path("net")))

    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_exported_file_has_float16_kernels_and_no_debug_metadata(exported_path):
    kernels = [
        tensor for tensor in onnx.load(exported_path).graph.initializer if len(tensor.dims) == 4
    ]

    assert {kernel.data_type for kernel in kernels} == {onnx.TensorProto.FLOAT16}
    for text in (b"network.py", b"stack_trace", b"pkg.", sys.prefix.encode() + b"/"):
        assert text not in exported_path.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="loader workers are forked only on Linux")
def test_loader_workers_get_no_pickled_copy_of_the_photographs(tmp_path, monkeypatch):
    annotations = Annotations(disc=geometry.make_ellipse(get_disc_xy_px(0), 44), is_outlined=True)
    sample = create_sample(read_photograph(make_jpeg(0)), annotations, "clinic", "clinic")
    monkeypatch.setattr(
        TrainingSample, "__reduce_ex__", lambda *_: pytest.fail("a photograph was pickled")
    )

    progress = loop.train_network(
        "net",
        [sample],
        tmp_path / "net.onnx",
        start="scratch",
        steps=2,
        batch_size=2,
        worker_count=2,
    )

    step, loss = next(progress)
    progress.close()
    assert step == 1
    assert np.isfinite(loss)
