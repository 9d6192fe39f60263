"""The training loop of both networks."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from opticdisc.workers.methods import net
from opticdisc.workers.prepare import locator
from opticdisc.workers.training import network
from opticdisc.workers.training.samples import TrainingSample, compute_sampling_probabilities
from opticdisc.workers.training.views import sample_locator_view, sample_net_view

_LEARNING_RATE = 1.5e-3
# When fine-tuning, the learning rate is interpolated by the step count: short runs need a low one.
_FINE_TUNING_STEPS, _FINE_TUNING_RATES = (500, 5000), (3e-4, 1e-3)
_HEADS_RATE_FACTOR = 4
# A sample's index and a seed.
type _SampleKey = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class _NetworkConfig:
    sample_view: Callable[[TrainingSample, np.random.Generator], dict[str, Any]]
    summary: tuple[str, ...]
    summary_weight: float
    # Whether each group of graders gets heads of its own.
    has_group_heads: bool
    # Hard-example mining: a sample's probability grows with this power of its disc's Dice loss.
    mining_exponent: float


_NETWORK_CONFIGS = {
    "locator": _NetworkConfig(
        sample_view=sample_locator_view,
        summary=locator.SUMMARY_NAMES,
        summary_weight=0.5,
        has_group_heads=False,
        mining_exponent=1.5,
    ),
    # A high loss of `net` is caused by label noise as often as by the network.
    "net": _NetworkConfig(
        sample_view=sample_net_view,
        summary=net.SUMMARY_NAMES,
        summary_weight=0.15,
        has_group_heads=True,
        mining_exponent=0,
    ),
}


class _ViewDataset(Dataset[dict[str, Any]]):
    def __init__(self, samples: Sequence[TrainingSample], config: _NetworkConfig) -> None:
        self.samples, self.config = samples, config

    def __getitem__(self, key: _SampleKey) -> dict[str, Any]:
        index, seed = key
        view = self.config.sample_view(self.samples[index], np.random.default_rng(seed))
        return {**view, "sample_index": index}


class _HardExampleSampler:
    """Yields sample keys, weighted by a moving average of each sample's Dice loss."""

    def __init__(
        self, samples: Sequence[TrainingSample], config: _NetworkConfig, view_count: int
    ) -> None:
        self.probabilities = compute_sampling_probabilities(samples)
        self.config, self.view_count = config, view_count
        self.dice_losses = np.full(len(samples), 0.15)

    def __iter__(self) -> Iterator[_SampleKey]:
        rng = np.random.default_rng(self.view_count)
        for _ in range(self.view_count):
            probabilities = self.probabilities * self.dice_losses**self.config.mining_exponent
            index = int(rng.choice(len(probabilities), p=probabilities / probabilities.sum()))
            yield index, int(rng.integers(2**62))

    def update_losses(self, sample_indices: Tensor, dice_losses: Tensor) -> None:
        indices, losses = sample_indices.cpu().numpy(), dice_losses.cpu().numpy()
        self.dice_losses[indices] += 0.06 * (losses + 0.01 - self.dice_losses[indices])


def _compute_loss(
    maps: Tensor, summary: Tensor, batch: dict[str, Tensor], summary_weight: float
) -> tuple[Tensor, Tensor]:
    """Return the loss, and the Dice loss of each view's disc.

    Cross-entropy keeps the edge probabilities calibrated; Dice gives weight to small objects.
    """
    # Half the resolution loses nothing, since the masks have soft edges.
    masks, weights = (
        functional.avg_pool2d(batch[name] / 255, 2) for name in ("masks", "mask_weights")
    )
    logits = functional.interpolate(maps.float(), masks.shape[2:], mode="bilinear")
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, masks, weights)
    probabilities, masks = logits.sigmoid() * weights, masks * weights
    intersection, total = (probabilities * masks).sum((2, 3)), (probabilities + masks).sum((2, 3))
    dice = (1 - 2 * intersection / (total + 1)) * (masks.sum((2, 3)) > 0)
    summary_loss = functional.binary_cross_entropy_with_logits(
        summary, batch["summary"], batch["summary_weights"], reduction="sum"
    )
    loss = 8 * cross_entropy + dice.mean() + summary_weight * summary_loss / len(maps)
    return loss, dice[:, 0].detach()


def _build_group_heads(samples: Sequence[TrainingSample]) -> tuple[network.GroupHeads, Tensor]:
    """Return the heads, and the index of each sample's grader group."""
    names, groups = np.unique([sample.grader_group for sample in samples], return_inverse=True)
    groups_with_cups = {sample.grader_group for sample in samples if sample.cup is not None}
    annotated_maps = torch.tensor([[True, name in groups_with_cups] for name in names])
    return network.GroupHeads(annotated_maps), torch.tensor(groups)


def train_network(
    name: str,
    samples: Sequence[TrainingSample],
    path: Path,
    *,
    start: str | Path,
    steps: int,
    batch_size: int,
    worker_count: int = 0,
) -> Iterator[tuple[int, float]]:
    """Train `locator` or `net` and write it to `path`, periodically yielding (step, loss).

    `start` is `pretrained`, `scratch`, or an ONNX file to resume from. Uses a GPU if available.
    """
    torch.manual_seed(0)
    cv2.setNumThreads(1)
    config = _NETWORK_CONFIGS[name]
    model = network.SegmentationNetwork(map_count=2, summary_count=len(config.summary))
    if start == "pretrained":
        network.load_pretrained_encoder(model)
    elif isinstance(start, Path):
        network.load_onnx(model, start)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    heads, groups = _build_group_heads(samples)
    heads, groups = heads.to(device), groups.to(device)
    learning_rate = _LEARNING_RATE
    if isinstance(start, Path):
        learning_rate = float(np.interp(steps, _FINE_TUNING_STEPS, _FINE_TUNING_RATES))
    body = [value for key, value in model.named_parameters() if not key.startswith("summary")]
    parameter_groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in body if parameter.ndim > 1], "weight_decay": 0.05},
        {"params": [parameter for parameter in body if parameter.ndim <= 1]},
        {
            "params": [*heads.parameters(), *model.summary.parameters()],
            "lr": _HEADS_RATE_FACTOR * learning_rate,
        },
    ]
    optimiser = torch.optim.AdamW(parameter_groups, lr=learning_rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (0.04 * steps), 1.04 * (1 - step / steps), 1)
    )
    sampler = _HardExampleSampler(samples, config, steps * batch_size)
    batches = DataLoader(
        _ViewDataset(samples, config),
        batch_size,
        sampler=sampler,
        num_workers=worker_count,
        # Forked workers share the photographs' memory; any other start method pickles a copy for
        # each worker. Fork is unsafe on macOS and unavailable on Windows.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
    )
    losses = []
    for step, batch in enumerate(batches, 1):
        batch = {key: value.to(device) for key, value in batch.items()}
        features, summary = model.extract_features(batch["rgb"])
        logits = model.maps(features)
        if config.has_group_heads:
            logits = logits + heads(features, groups[batch["sample_index"]])
        loss, dice_losses = _compute_loss(logits, summary, batch, config.summary_weight)
        sampler.update_losses(batch["sample_index"], dice_losses)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimiser.step()
        schedule.step()
        losses.append(loss.detach())
        if len(losses) >= steps / 20:
            yield step, torch.stack(losses).mean().item()
            losses = []
    network.save_onnx(model, path, config.summary)
