"""Fuses the methods' results into a decision, for the fusion stage and for `pipeline`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opticdisc.shared.decision.calibration import CONSENSUS
from opticdisc.shared.decision.cascade import DecisionBatch
from opticdisc.shared.decision.feature_matrix import FeatureMatrix, build_features, choose_cup
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.measures import measure_contours
from opticdisc.shared.domain.method_names import CUP_METHOD, SUPPLIED
from opticdisc.shared.domain.nerve_head import NerveHead
from opticdisc.shared.domain.records import Contour, Segmentation
from opticdisc.shared.images.cup_masks import CupError, SuppliedCup, check_cup
from opticdisc.shared.results import PhotographResult


@dataclass(frozen=True, kw_only=True)
class FusionInput:
    """One photograph, ready for the cascade under any policy."""

    results: Mapping[str, Segmentation | None]
    features: FeatureMatrix
    cup: Contour | None
    cup_is_supplied: bool
    cup_rejection: str


def make_fusion_input(
    results: Mapping[str, Segmentation | None],
    image_features: Mapping[str, float],
    size_px: tuple[int, int],
    supplied: SuppliedCup | CupError | None = None,
) -> FusionInput:
    rejection = _get_cup_rejection(
        supplied, size_px, [result.disc for result in results.values() if result]
    )
    accepted_cup = supplied.contour if isinstance(supplied, SuppliedCup) and not rejection else None
    return FusionInput(
        results=results,
        features=build_features(
            results, {**image_features, "cup_refused": float(bool(rejection))}, accepted_cup
        ),
        cup=choose_cup(results, accepted_cup),
        cup_is_supplied=accepted_cup is not None,
        cup_rejection=rejection,
    )


def build_result(
    fusion_input: FusionInput, batch: DecisionBatch, index: int, policy: Policy
) -> PhotographResult:
    """Return entry `index` of `batch`, with its contours."""
    names = ("confidence", "doubt", "cdr", "cdr_low", "cdr_high")
    numbers = {name: float(getattr(batch, name)[index]) for name in names}
    selected = fusion_input.results.get(batch.method[index])
    fields: dict[str, Any] = {
        name: None if math.isnan(value) else value for name, value in numbers.items()
    }
    if selected and fusion_input.cup is not None:
        fields["cup_source"] = SUPPLIED if fusion_input.cup_is_supplied else CUP_METHOD
        fields["supplied_cup" if fusion_input.cup_is_supplied else "network_cup"] = fusion_input.cup
    # A calibration changes the contours, which are then measured when they are read.
    if selected and policy.habit == CONSENSUS:
        fields["stored_measures"] = measure_contours(NerveHead(selected.disc, fusion_input.cup))
    return PhotographResult(
        status=batch.status[index],
        reason=batch.reason[index],
        method=batch.method[index],
        method_disc=selected.disc if selected else None,
        policy=policy.name,
        calibration=policy.habit,
        **fields,
    )


def _get_cup_rejection(
    supplied: SuppliedCup | CupError | None, size_px: tuple[int, int], discs: list[Contour]
) -> str:
    """Any policy may choose any of the discs later, so the cup must fit most of them."""
    if not isinstance(supplied, SuppliedCup):
        return str(supplied or "")
    errors = []
    for disc in discs:
        try:
            check_cup(supplied, *size_px, disc)
        except CupError as error:
            errors.append(str(error))
    return errors[0] if errors and 2 * len(errors) >= len(discs) else ""
