"""The result of a method that refines a first estimate."""

from dataclasses import dataclass

from opticdisc.shared.domain.records import Contour, Segmentation


@dataclass(frozen=True, kw_only=True)
class RefinedSegmentation(Segmentation):
    # `evaluate` scores it as a baseline. It stays in crop pixels, and is not stored.
    initial_contour: Contour
