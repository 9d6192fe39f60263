"""Analyses one photograph in this process, without a store.

`analyse`, `evaluate`, `tune` and `train` all use this module. The stages run the same three
steps with the same functions, and store the intermediate results.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.image_attributes import ImageAttributes
from opticdisc.shared.domain.method_names import CUP_METHOD, METHODS
from opticdisc.shared.domain.records import Photograph, PreparedImage, Segmentation
from opticdisc.shared.domain.statuses import FAILED, UNGRADABLE
from opticdisc.shared.images.cup_masks import CupError, SuppliedCup
from opticdisc.shared.results import PhotographResult, append_cup_rejection
from opticdisc.workers import fusion, models
from opticdisc.workers.prepare.crop import prepare_photograph


@dataclass(frozen=True, kw_only=True)
class PipelineOutput:
    """The policy-independent output of `prepare_photograph` and the methods for one photograph."""

    width_px: int
    height_px: int
    prepared: PreparedImage
    fusion_input: fusion.FusionInput
    have_all_methods_failed: bool


def segment_photograph(
    photograph: Photograph,
    models_dir: Path | None = None,
    cup: SuppliedCup | CupError | None = None,
) -> PipelineOutput:
    prepared = prepare_photograph(photograph, models_dir)
    results: dict[str, Segmentation | None] = dict.fromkeys(METHODS)
    failure_count = 0
    if prepared.crop is not None:
        for name in METHODS:
            try:
                results[name] = models.run_method(name, prepared.crop, models_dir)
            except models.ModelError, MemoryError:
                raise
            except Exception:  # As in a worker, the other methods still give a result.
                failure_count += 1
    size_px = (photograph.width_px, photograph.height_px)
    return PipelineOutput(
        width_px=photograph.width_px,
        height_px=photograph.height_px,
        prepared=prepared,
        fusion_input=fusion.make_fusion_input(results, prepared.signals, size_px, cup),
        have_all_methods_failed=failure_count == len(METHODS),
    )


def decide_result(
    output: PipelineOutput, policy: Policy, models_dir: Path | None = None
) -> PhotographResult:
    """Return the result that the fusion stage would store for `output` under `policy`."""
    fields: dict[str, Any] = {"width_px": output.width_px, "height_px": output.height_px}
    fusion_input = output.fusion_input
    network_result = fusion_input.results[CUP_METHOD]
    fields["attributes"] = ImageAttributes.from_features(
        output.prepared.signals, network_result.signals if network_result else None
    )
    if output.prepared.crop is None:
        return PhotographResult(
            status=UNGRADABLE, reason=output.prepared.rejection_reason, **fields
        )
    if output.have_all_methods_failed:
        return PhotographResult(status=FAILED, reason="every method failed", **fields)
    result = fusion.build_result(
        fusion_input, run_cascade(policy, fusion_input.features), 0, policy
    )
    if result.method:
        fields["model_version"] = models.get_model_version(result.method, models_dir)
    if result.cup_source == CUP_METHOD:
        fields["cup_model_version"] = models.get_model_version(CUP_METHOD, models_dir)
    reason = append_cup_rejection(
        result.reason, fusion_input.cup_rejection, result.status, result.person
    )
    return replace(result, reason=reason, **fields)
