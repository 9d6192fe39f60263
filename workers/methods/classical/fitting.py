"""Sample weights, augmentation and serialisation for the classical methods."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from opticdisc.shared.domain.records import TrainingExample
from opticdisc.workers.methods.classical.imaging import Floats


def compute_sample_weights(examples: Sequence[TrainingExample]) -> Floats:
    """Return weights that sum to 1 and give every labelled set the same total."""
    counts = Counter(example.set_name for example in examples)
    return np.array([1 / (counts[example.set_name] * len(counts)) for example in examples])


def save_model(model: Any, path: Path) -> None:
    """Write a dataclass of arrays, and of such dataclasses, as plain arrays."""
    with path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **_flatten_record(model))


def load_model[Record](record_type: type[Record], path: Path) -> Record:
    with np.load(path, allow_pickle=False) as arrays:
        return _build_record(record_type, arrays)


def _flatten_record(record: Any, prefix: str = "") -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for name, value in vars(record).items():
        key = prefix + name
        arrays.update(_flatten_record(value, f"{key}.") if is_dataclass(value) else {key: value})
    return arrays


def _build_record(record_type: Any, arrays: Mapping[str, Any], prefix: str = "") -> Any:
    values = {}
    for field in fields(record_type):
        key = prefix + field.name
        if is_dataclass(field.type):
            values[field.name] = _build_record(field.type, arrays, f"{key}.")
        else:
            values[field.name] = arrays[key][()]
    return record_type(**values)


def vary_exposure(examples: Sequence[TrainingExample]) -> list[TrainingExample]:
    """Return `examples` with a random gain and gamma applied to every second one."""
    rng = np.random.default_rng(0)
    augmented = list(examples)
    for index in range(1, len(augmented), 2):
        rgb = augmented[index].rgb
        # Gains reach far enough to saturate red across the disc.
        disc_red = np.quantile(rgb[::4, ::4, 0], 0.9) + 1
        gains = np.exp(rng.normal(0, 0.15, 3)) * rng.uniform(0.6, 1.35) / disc_red
        curves = (np.arange(256)[:, None] * gains) ** rng.uniform(0.7, 1.3, 3)
        table = np.rint(255 * np.minimum(curves, 1)).astype(np.uint8)
        augmented[index] = replace(augmented[index], rgb=cv2.LUT(rgb, table[None]))
    return augmented
