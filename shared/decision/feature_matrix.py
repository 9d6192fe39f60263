"""The inputs of a decision, as one feature vector per photograph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.shared.domain.nerve_head import compute_vertical_cdr
from opticdisc.shared.domain.records import Contour, Segmentation


@dataclass(frozen=True, kw_only=True)
class FeatureMatrix:
    # The column names. Each method that was run has a `get_confidence.` column.
    feature_names: tuple[str, ...]
    # (photographs, features); NaN where a method has no result.
    values: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def methods(self) -> tuple[str, ...]:
        prefix = "confidence."
        return tuple(
            name.removeprefix(prefix) for name in self.feature_names if name.startswith(prefix)
        )

    def get_column(self, name: str) -> NDArray[np.float64]:
        if name not in self.feature_names:
            return np.full(len(self), np.nan)
        return self.values[:, self.feature_names.index(name)].astype(np.float64)

    def get_confidence(self, method: str) -> NDArray[np.float64]:
        return self.get_column(f"confidence.{method}")

    def get_cdr(self, method: str) -> NDArray[np.float64]:
        """Return the vertical CDR that the cup has within this method's disc."""
        return self.get_column(f"cdr.{method}")

    def get_overlap(self, first: str, second: str) -> NDArray[np.float64]:
        """Return intersection over union of two methods' discs; NaN for a method with itself."""
        return self.get_column("overlap." + ".".join(sorted([first, second])))

    @property
    def has_supplied_cup(self) -> NDArray[np.bool_]:
        return self.get_column("cup_supplied") == 1

    def select_rows(self, selection: Any) -> FeatureMatrix:
        return FeatureMatrix(feature_names=self.feature_names, values=self.values[selection])


def choose_cup(
    results: Mapping[str, Segmentation | None], supplied_cup: Contour | None = None
) -> Contour | None:
    """Return the supplied cup, else the network's."""
    network_result = results.get(CUP_METHOD)
    return network_result.cup if supplied_cup is None and network_result else supplied_cup


def build_features(
    results: Mapping[str, Segmentation | None],
    image_features: Mapping[str, float],
    supplied_cup: Contour | None = None,
) -> FeatureMatrix:
    """Return one photograph's features from every method's result and `prepare`'s features."""
    segmentations = {name: result for name, result in sorted(results.items()) if result}
    cup = choose_cup(results, supplied_cup)
    row = {"cup_supplied": float(supplied_cup is not None), **image_features}
    for name in results:
        row[f"confidence.{name}"] = row[f"cdr.{name}"] = np.nan
    for name, result in segmentations.items():
        row[f"confidence.{name}"] = result.confidence
        row.update({f"{name}.{feature}": value for feature, value in result.signals.items()})
        if cup is not None:
            row[f"cdr.{name}"] = compute_vertical_cdr(result.disc, cup)
    if len(segmentations) > 1:
        overlaps = geometry.compute_iou_matrix([result.disc for result in segmentations.values()])
        for (i, first), (j, second) in combinations(enumerate(segmentations), 2):
            row[f"overlap.{first}.{second}"] = overlaps[i, j]
    names = tuple(sorted(row))
    return FeatureMatrix(
        feature_names=names, values=np.array([[row[name] for name in names]], np.float32)
    )


def concatenate_features(batches: Sequence[FeatureMatrix]) -> FeatureMatrix:
    """Stack `batches` on the union of their columns; a missing value is NaN."""
    names = tuple(sorted({name for batch in batches for name in batch.feature_names}))
    blocks = [np.column_stack([batch.get_column(name) for name in names]) for batch in batches]
    return FeatureMatrix(feature_names=names, values=np.vstack(blocks).astype(np.float32))
