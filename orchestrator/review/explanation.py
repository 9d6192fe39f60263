"""The explanation of a photograph's result: the cascade's trace, and an image of all contours."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from opticdisc.orchestrator.contours import draw_contour
from opticdisc.shared.decision.cascade import DecisionBatch, run_cascade
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import CROP_SIZE_PX, Contour, CropTransform
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import policies, preparations, result_reader, segmentations
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.preparations import Previews
from opticdisc.shared.store.segmentations import StoredSegmentation

_PANEL_PX, _CAPTION_PX, _GAP_PX = 384, 72, 6
_MAX_COLUMN_COUNT = 3
# As in the overlays of an export.
_DISC_RGB, _CUP_RGB = (0, 229, 255), (20, 30, 160)
_CHOSEN_RGB, _TEXT_RGB, _BACKGROUND_RGB = (240, 228, 66), (235, 235, 235), (24, 24, 24)


@dataclass(frozen=True, kw_only=True)
class MethodSummary:
    """One method's output and outcome in a decision. A missing value is NaN."""

    method: str
    model_version: str
    confidence: float
    # NaN for a method that is not in the policy's order.
    threshold: float
    band: str
    cdr: float
    outcome: str
    is_chosen: bool
    disc: Contour | None


@dataclass(frozen=True, kw_only=True)
class CascadeTrace:
    """The cascade's last decision on a photograph, step by step."""

    policy: Policy
    method_summaries: list[MethodSummary]
    selection_reason: str
    disc_risk: float
    cup_risk: float
    doubt: float
    cup: Contour | None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    result: PhotographResult
    # Oldest first, each with its policy, if it has one.
    earlier_decisions: list[tuple[PhotographResult, Policy | None]]
    # None where no method has run.
    cascade: CascadeTrace | None
    # None if the file could not be read.
    previews: Previews | None


def explain_result(store: Store, photograph_id: int) -> Explanation:
    with store.read() as connection:
        result = result_reader.get_results(connection, [photograph_id])[photograph_id]
        history = result_reader.list_history(connection, photograph_id)
        previews = preparations.get_photograph_previews(connection, photograph_id)
    policies_by_id = {
        policy_id: policies.get_policy(store, policy_id)
        for policy_id in {entry.policy_id for entry in history}
        if policy_id
    }

    # After a manual decision, explain the last automatic decision that precedes it.
    automatic = [
        entry
        for entry in history
        if not entry.person and (entry.decision_id or 0) <= (result.decision_id or 0)
    ]
    cascade = None
    if automatic and (policy := policies_by_id.get(automatic[-1].policy_id or 0)):
        cascade = _trace_cascade(store, photograph_id, automatic[-1], policy)
    return Explanation(
        result=result,
        earlier_decisions=[
            (entry, policies_by_id.get(entry.policy_id or 0))
            for entry in history
            if entry.decision_id != result.decision_id
        ],
        cascade=cascade,
        previews=previews,
    )


def _trace_cascade(
    store: Store, photograph_id: int, decision: PhotographResult, policy: Policy
) -> CascadeTrace:
    with store.read() as connection:
        features = segmentations.get_evidence(connection, decision.evidence_id or 0)
        method_results = segmentations.get_segmentations_as_of(
            connection, photograph_id, decision.newest_result_id or 0
        )
    batch = run_cascade(policy, features)
    summaries = []
    for method in dict.fromkeys([*policy.order, *features.methods]):
        result, confidence = method_results.get(method), float(features.get_confidence(method)[0])
        has_band = method in policy.bands and not np.isnan(confidence)
        disc = result.disc if result else None
        summaries.append(
            MethodSummary(
                method=method,
                model_version=result.model_version if result else "",
                confidence=confidence,
                threshold=policy.get_threshold(method) if method in policy.order else np.nan,
                band=policy.get_band(method, confidence) if has_band else "",
                cdr=float(
                    policy.habit.calibrate_cdr(
                        method, features.get_cdr(method), features.has_supplied_cup
                    )[0]
                ),
                outcome=_describe_outcome(method, result, policy, batch),
                is_chosen=method == batch.method[0],
                disc=None if disc is None else policy.habit.calibrate_disc(method, disc),
            )
        )
    return CascadeTrace(
        policy=policy,
        method_summaries=summaries,
        selection_reason=_describe_selection(policy, batch),
        disc_risk=float(batch.disc_risk[0]),
        cup_risk=float(batch.cup_risk[0]),
        doubt=float(batch.doubt[0]),
        cup=decision.cup,
    )


def _describe_outcome(
    method: str, result: StoredSegmentation | None, policy: Policy, batch: DecisionBatch
) -> str:
    """Derive a method's outcome from the cascade's output, so that the two cannot disagree."""
    winner, is_confident = batch.method[0], batch.is_confident[0]
    if result is None:
        return "was not run"
    if result.disc is None:
        return f"failed: {result.failure}" if result.failure else "found no disc"
    if method == winner:
        return "chosen" if is_confident else "chosen as fallback"
    if method not in policy.order:
        return "not in the order"
    if not winner:
        return "not used"
    if is_confident and policy.order.index(method) > policy.order.index(winner):
        return "not needed"
    return "below its threshold"


def _describe_selection(policy: Policy, batch: DecisionBatch) -> str:
    winner, order = batch.method[0], ", ".join(policy.order)
    if not winner:
        return f"No outline was chosen: {batch.reason[0]}."
    if batch.is_confident[0]:
        return f"{winner} is the first in the order ({order}) to reach its threshold."
    prefix = f"No method in the order ({order}) reached its threshold"
    if winner == policy.fallback:
        return f"{prefix}, so the fallback, {winner}, was taken."
    return f"{prefix} and the fallback has no outline, so the first that has one, {winner}, won."


def write_comparison_image(explanation: Explanation, path: Path) -> None:
    """Write a PNG with panels for the photograph, the result and each method in policy order."""
    previews, result, cascade = explanation.previews, explanation.result, explanation.cascade
    assert previews is not None
    preview = ImageOps.pad(Image.open(io.BytesIO(previews.preview_jpeg)), (_PANEL_PX, _PANEL_PX))
    panels = [(preview, [f"photograph {result.photograph_id}", result.status], False)]
    if previews.detail_jpeg and previews.transform:
        detail, transform = Image.open(io.BytesIO(previews.detail_jpeg)), previews.transform
        author = "a person" if result.person else result.method
        caption = [f"result: {author or 'none'}", _format_cdr(result.cdr), "light: disc; dark: cup"]
        panels.append((_render_panel(detail, transform, result.disc, result.cup), caption, False))
        for summary in cascade.method_summaries if cascade else ():
            panel = _render_panel(detail, transform, summary.disc, cascade.cup if cascade else None)
            panels.append((panel, _format_caption(summary), summary.is_chosen))

    step_x_px, step_y_px = _PANEL_PX + _GAP_PX, _PANEL_PX + _CAPTION_PX
    column_count = min(len(panels), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(panels) / _MAX_COLUMN_COUNT)
    size_px = (column_count * step_x_px - _GAP_PX, row_count * step_y_px)
    canvas = Image.new("RGB", size_px, _BACKGROUND_RGB)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(16)
    for index, (panel, caption, is_chosen) in enumerate(panels):
        x_px, y_px = index % _MAX_COLUMN_COUNT * step_x_px, index // _MAX_COLUMN_COUNT * step_y_px
        canvas.paste(panel, (x_px, y_px))
        colour = _CHOSEN_RGB if is_chosen else _TEXT_RGB
        if is_chosen:
            draw.rectangle(
                (x_px, y_px, x_px + _PANEL_PX - 1, y_px + _PANEL_PX - 1), None, colour, 3
            )
        draw.multiline_text((x_px + 6, y_px + _PANEL_PX + 5), "\n".join(caption), colour, font)
    canvas.save(path, "PNG")


def _format_cdr(cdr: float | None) -> str:
    return "no CDR" if cdr is None or math.isnan(cdr) else f"CDR {cdr:.2f}"


def _format_caption(summary: MethodSummary) -> list[str]:
    lines = [f"{summary.method}: {summary.outcome}"]
    if summary.disc is not None:
        suffix = "" if math.isnan(summary.threshold) else f", threshold {summary.threshold:.3f}"
        lines += [f"confidence {summary.confidence:.3f}{suffix}", _format_cdr(summary.cdr)]
    return lines


def _render_panel(
    detail: Image.Image, transform: CropTransform, disc: Contour | None, cup: Contour | None
) -> Image.Image:
    panel = np.array(detail.resize((_PANEL_PX, _PANEL_PX), Image.Resampling.BICUBIC))
    if disc is not None:
        cups = [] if cup is None else [(geometry.clip_contour(cup, disc), _CUP_RGB)]
        for contour, colour in [*cups, (disc, _DISC_RGB)]:
            draw_contour(
                panel, transform.to_crop(contour), _PANEL_PX / CROP_SIZE_PX, colour, width_px=2
            )
    return Image.fromarray(panel)
