"""The architecture that the locator and `net` share, and its ONNX import and export.

The encoder is MobileNetV4-Conv-S (Qin et al., 2024). Its layers carry the names that timm's
ImageNet weights use, so those load without timm.
"""

import logging
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from onnxscript import optimizer
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from opticdisc.workers.inference import INPUT_SIZE_PX, SUMMARY_KEY

PRETRAINED_ENCODER = "timm/mobilenetv4_conv_small.e2400_r224_in1k"

# Inverted bottlenecks: first depthwise kernel, middle kernel (0 for none), inner channels.
_STRIDE_16_BLOCKS = [(5, 5, 192), *[(0, 3, 192)] * 4, (3, 0, 384)]
_STRIDE_32_BLOCKS = [(3, 3, 576), (5, 5, 512), (0, 5, 512), (0, 5, 384), (0, 3, 512), (0, 3, 512)]
_STAGE_CHANNELS = (32, 64, 96, 128)
_DECODER_CHANNELS = (24, 32, 48, 64)
_BLOCK_DROP_PROBABILITY = 0.1


def _build_conv(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    *,
    groups: int = 1,
    relu: bool = True,
    norm: str = "bn",
) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["conv"] = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, bias=False)
    layers[norm] = nn.BatchNorm2d(outputs)
    if relu:
        layers["relu"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


class _Bottleneck(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, start_kernel: int, middle_kernel: int, inner: int
    ) -> None:
        super().__init__()
        self.is_residual = inputs == outputs
        stride = 1 if self.is_residual else 2
        if start_kernel:
            self.dw_start = _build_conv(inputs, inputs, start_kernel, groups=inputs, relu=False)
        self.pw_exp = _build_conv(inputs, inner, 1)
        if middle_kernel:
            self.dw_mid = _build_conv(inner, inner, middle_kernel, stride, groups=inner)
        self.pw_proj = _build_conv(inner, outputs, 1, relu=False)

    def forward(self, features: Tensor) -> Tensor:
        branch = features
        for layer in self.children():
            branch = layer(branch)
        if not self.is_residual:
            return branch
        if self.training:
            keep_mask = functional.dropout(
                torch.ones_like(branch[:, :1, :1, :1]), _BLOCK_DROP_PROBABILITY
            )
            branch = branch * keep_mask
        return features + branch


def _build_plain_stage(inputs: int, inner: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        _build_conv(inputs, inner, 3, 2, norm="bn1"), _build_conv(inner, outputs, 1, norm="bn1")
    )


def _build_bottleneck_stage(
    inputs: int, outputs: int, blocks: list[tuple[int, int, int]]
) -> nn.Module:
    return nn.Sequential(
        *(_Bottleneck(outputs if i else inputs, outputs, *block) for i, block in enumerate(blocks))
    )


class SegmentationNetwork(nn.Module):
    """Maps (N, rows, columns, 3) uint8 images to logit maps at a quarter of that size, and to a
    few image-level logits, the summary."""

    def __init__(self, map_count: int, summary_count: int) -> None:
        super().__init__()
        self.conv_stem = nn.Conv2d(3, 32, 3, 2, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        self.blocks = nn.ModuleList(
            [
                _build_plain_stage(32, 32, 32),
                _build_plain_stage(32, 96, 64),
                _build_bottleneck_stage(64, 96, _STRIDE_16_BLOCKS),
                _build_bottleneck_stage(96, 128, _STRIDE_32_BLOCKS),
            ]
        )
        widths = _DECODER_CHANNELS
        self.lateral = nn.ModuleList(
            _build_conv(stage, width, 1)
            for stage, width in zip(_STAGE_CHANNELS, widths, strict=True)
        )
        self.narrow = nn.ModuleList(_build_conv(widths[i + 1], widths[i], 1) for i in range(3))
        self.mix = nn.ModuleList(_build_conv(width, width, 3) for width in widths[:3])
        self.maps = nn.Conv2d(widths[0], map_count, 1)
        self.summary = nn.Linear(_STAGE_CHANNELS[-1], summary_count)

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        features, summary = self.extract_features(rgb)
        return self.maps(features), summary

    def extract_features(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decoder's features, and the summary logits."""
        # Standardising each view removes most of a camera's exposure and white balance.
        image = rgb.permute(0, 3, 1, 2).float()
        image = image - image.mean((2, 3), keepdim=True)
        deviation = (image * image).mean((2, 3), keepdim=True).sqrt()
        image = image * (2 / (deviation + deviation.mean(1, keepdim=True) + 2))

        stages = [functional.relu(self.bn1(self.conv_stem(image)))]
        for stage in self.blocks:
            stages.append(stage(stages[-1]))
        merged = self.lateral[3](stages[4])
        for i in (2, 1, 0):
            coarse = functional.interpolate(self.narrow[i](merged), scale_factor=2, mode="bilinear")
            merged = self.mix[i](coarse + self.lateral[i](stages[i + 1]))
        return merged, self.summary(stages[4].mean((2, 3)))


class GroupHeads(nn.Module):
    """Each grader group's offset to the maps, used only in training.

    Without these the network would learn to recognise a camera in order to predict its graders'
    bias. They sum to zero over the groups, so the network's own maps are the groups' consensus.
    """

    def __init__(self, annotated_maps: Tensor) -> None:
        """`annotated_maps` is (groups, maps): whether that group annotates that map."""
        super().__init__()
        self.annotated_maps: Tensor
        self.register_buffer("annotated_maps", annotated_maps.float()[..., None])
        self.weights = nn.Parameter(torch.zeros(*annotated_maps.shape, _DECODER_CHANNELS[0] + 1))

    def forward(self, features: Tensor, groups: Tensor) -> Tensor:
        mean = (self.weights * self.annotated_maps).sum(0) / self.annotated_maps.sum(0).clamp(min=1)
        offsets = (self.weights - mean)[groups]
        kernels, biases = offsets[..., :-1], offsets[..., -1, None, None]
        return torch.einsum("nmc,nchw->nmhw", kernels, features) + biases


def load_pretrained_encoder(network: SegmentationNetwork) -> None:
    weights = load_file(hf_hub_download(PRETRAINED_ENCODER, "model.safetensors"))
    state = network.state_dict()
    encoder_keys = [name for name in state if name.startswith(("conv_stem", "bn1", "blocks"))]
    network.load_state_dict({**state, **{name: weights[name] for name in encoder_keys}})


def load_onnx(network: SegmentationNetwork, path: Path) -> None:
    """Load the weights of a file that `save_onnx` wrote into `network`."""
    stored = {
        tensor.name.removesuffix(".half"): torch.tensor(numpy_helper.to_array(tensor))
        for tensor in onnx.load(path).graph.initializer
    }
    for name, weights in network.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            # If the file has fewer outputs, the remaining ones keep their initial weights.
            weights[: len(stored[name])] = stored[name]


def save_onnx(network: SegmentationNetwork, path: Path, summary_names: Sequence[str]) -> None:
    """Write the layers unfused and by name, so that training can resume from the file.

    Kernels are stored as float16, which halves the file; ONNX Runtime casts and fuses on loading.
    """
    # The exporter logs each torchvision operator that it cannot register.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.cpu().eval(),
            (torch.zeros(1, INPUT_SIZE_PX, INPUT_SIZE_PX, 3, dtype=torch.uint8),),
            input_names=["rgb"],
            output_names=["maps", "summary"],
            opset_version=20,
            # The full optimiser would fuse each batch normalisation into its convolution.
            optimize=False,
            verbose=False,
        )
    assert program is not None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    graph = model.graph
    # The exporter's debug metadata holds stack traces with this machine's paths.
    graph.ClearField("value_info")
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        element.ClearField("metadata_props")
    for tensor in graph.initializer:
        if len(tensor.dims) == 4:
            name, half = tensor.name, numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(half, f"{name}.half"))
            cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)
    onnx.helper.set_model_props(model, {SUMMARY_KEY: " ".join(summary_names)})
    onnx.save(model, path)
