"""A grader's actions on a photograph. Each stores a decision by compare-and-set."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from opticdisc.orchestrator.intake.incoming import RUN, SUBMIT, WATCH
from opticdisc.orchestrator.screening.change import GRADER_HALF_WIDTH
from opticdisc.shared.broker.steps import LIVE, Step
from opticdisc.shared.decision.feature_matrix import choose_cup
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.measures import measure_contours
from opticdisc.shared.domain.method_names import CUP_METHOD, PERSON, SUPPLIED
from opticdisc.shared.domain.nerve_head import NerveHead, compute_vertical_cdr
from opticdisc.shared.domain.records import CROP_SIZE_PX, Contour, CropTransform, Segmentation
from opticdisc.shared.domain.statuses import MEASURED, REVIEW, UNGRADABLE
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.results import GradingAction, PhotographResult
from opticdisc.shared.store import (
    audit_log,
    decisions,
    files,
    job_queue,
    photographs,
    preparations,
    result_reader,
    sessions,
)
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.preparations import EarlierCrop
from opticdisc.shared.store.segmentations import get_segmentations_as_of
from opticdisc.shared.store.sessions import Draft, DraftKey

_MIN_SIDE_CROP_PX = 4
_MIN_SOLIDITY = 0.6
_MIN_CUP_FRACTION_IN_DISC = 0.5
# A fraction of the disc's height. Cropping the remainder changes a CDR by at most 0.02.
_MIN_FRACTION_IN_IMAGE = 0.98
_MAX_MANUAL_LOCATION_ERROR_PROBABILITY = 0.5

_VERBS: dict[str, str] = {
    GradingAction.ACCEPTED: "Accepted",
    GradingAction.CHANGED: "Changed to",
    GradingAction.OUTLINED: "For the sample:",
    GradingAction.RESTORED: "Restored",
}
_FILE_SOURCE, _PREVIEW_SOURCE = "the file", "the small preview, since the file is gone"


class UnknownPhotographError(OpticDiscError):
    """The photograph is not in the store."""


class DecisionConflictError(OpticDiscError):
    """The decision that the grader saw is no longer the current one."""


@dataclass(frozen=True, kw_only=True)
class GradingCase:
    """One of a photograph's decisions, and the alternatives that a grader may choose."""

    photograph_id: int
    # The current decision, or an earlier one that is viewed or restored.
    result: PhotographResult
    current: PhotographResult
    # Every decision on the photograph, oldest first.
    history: list[PhotographResult]
    # Set if the result was computed on a crop that has since been replaced.
    earlier_crop: EarlierCrop | None
    # None where no disc was found.
    transform: CropTransform | None
    # None for a method that found nothing.
    candidates: dict[str, Segmentation | None]
    # Retained after the photograph is marked ungradable, so that the rejection can be undone.
    cup: Contour | None

    @property
    def is_open_to_grading(self) -> bool:
        return self.current.status in (MEASURED, REVIEW, UNGRADABLE)

    @property
    def is_earlier(self) -> bool:
        return self.result.decision_id != self.current.decision_id


@dataclass(frozen=True, kw_only=True)
class DraftDecision:
    """An unsaved decision, built from a grader's input."""

    decision: PhotographResult
    # If False, the grader's draft is retained, since the key press may have been accidental.
    saves_draft: bool = False
    # The measured cup, clipped to the disc.
    cup: Contour | None = None
    # Shown to the grader before saving.
    warning: str = ""


@dataclass(frozen=True, kw_only=True)
class GradingRequest:
    person: str
    # The idempotency key: a retry of the request has the same hash.
    request_hash: str


def can_be_restored(entry: PhotographResult) -> bool:
    return entry.disc is not None or entry.status == UNGRADABLE


def load_case(connection: Connection, photograph_id: int, as_of: int | None = None) -> GradingCase:
    """`as_of` is the id of a decision in the photograph's history."""
    result = current = result_reader.get_results(connection, [photograph_id]).get(photograph_id)
    if result is None or current is None:
        raise UnknownPhotographError(f"There is no photograph {photograph_id}. See the worklist.")
    transform = preparations.get_crop_transforms(connection, [photograph_id]).get(photograph_id)
    history, earlier_crop = result_reader.list_history(connection, photograph_id), None
    if as_of is not None:
        result = next((entry for entry in history if entry.decision_id == as_of), None)
        if result is None or not can_be_restored(result):
            raise OpticDiscError("The history has no such decision with anything to restore.")
        if earlier_crop := preparations.get_earlier_crop(connection, photograph_id, as_of):
            transform = earlier_crop.transform
    method_results = get_segmentations_as_of(
        connection, photograph_id, result.newest_result_id or 0
    )
    calibration, supplied_cup = result.calibration, result.supplied_cup
    segmentations = {method: row.segmentation for method, row in method_results.items()}
    candidates = {
        method: x and replace(x, disc=calibration.calibrate_disc(method, x.disc))
        for method, x in segmentations.items()
    }
    cup = choose_cup(segmentations, supplied_cup) if result.cup is None else result.cup
    is_uncalibrated = result.cup is None and supplied_cup is None
    if is_uncalibrated and cup is not None and (cup_segmentation := segmentations[CUP_METHOD]):
        disc = cup_segmentation.disc
        cdr = float(
            calibration.calibrate_cdr(
                CUP_METHOD, compute_vertical_cdr(disc, cup), cup_is_supplied=False
            )
        )
        cup = calibration.calibrate_cup(
            cup, calibration.calibrate_disc(CUP_METHOD, disc), cdr, is_supplied=False
        )
    return GradingCase(
        photograph_id=photograph_id,
        result=result,
        current=current,
        history=history,
        earlier_crop=earlier_crop,
        transform=transform,
        candidates=candidates,
        cup=cup,
    )


def build_approval(case: GradingCase, changes: Draft, *, is_sampled: bool = False) -> DraftDecision:
    """Build a decision that accepts the contours, with `changes` applied.

    The page also requests this during a drag, so the displayed CDR equals the stored one.
    """
    result, method, disc, cup = case.result, changes.method, changes.disc, changes.cup
    if is_sampled and (disc is None or cup is None):
        raise OpticDiscError("For the sample, draw both the disc and the cup.")
    for name, contour in (("disc", disc), ("cup", cup)):
        if contour is not None:
            _validate_contour(name, contour, case.transform)
    method = PERSON if disc is not None else method or result.method
    is_unchanged = disc is None and cup is None and method == result.method
    if cup is None and result.cup_source == PERSON:
        cup = result.cup_in_disc
    if disc is None and method == result.method == PERSON:
        disc = result.disc
    candidate = case.candidates.get(method)
    final_disc = candidate.disc if candidate else disc
    if final_disc is None:
        raise OpticDiscError(
            "There is no such outline. Choose a method that found one, or click the disc."
        )
    _validate_disc_in_image(final_disc, result)
    final_cup = case.cup if cup is None else cup
    clipped_cup = cdr = cdr_low = cdr_high = None
    if final_cup is not None:
        clipped_cup = geometry.clip_contour(final_cup, final_disc).astype(np.float32)
        min_area_px2 = _MIN_CUP_FRACTION_IN_DISC * geometry.get_area_px2(final_cup)
        if geometry.get_area_px2(clipped_cup) < min_area_px2:
            raise OpticDiscError("The cup lies mostly outside the disc. Drag it into place.")
        if cup is not None:
            # A part outside the disc would be invisible, and would reappear if the disc grew.
            cup = final_cup = clipped_cup
        cdr, cdr_low, cdr_high = compute_vertical_cdr(final_disc, clipped_cup), 0.0, 1.0
        if is_unchanged and result.cdr is not None:
            cdr, cdr_low, cdr_high = result.cdr, result.cdr_low or 0.0, result.cdr_high or 1.0
        cdr_low = max(cdr_low, cdr - GRADER_HALF_WIDTH)
        cdr_high = min(cdr_high, cdr + GRADER_HALF_WIDTH)
    action = GradingAction.OUTLINED if is_sampled else GradingAction.CHANGED
    if is_unchanged and not is_sampled:
        action = GradingAction.RESTORED if case.is_earlier else GradingAction.ACCEPTED
    stored_cup_source = CUP_METHOD if result.supplied_cup is None else SUPPLIED
    decision = _build_decision(
        result,
        action,
        status=MEASURED,
        method=method,
        confidence=candidate.confidence if candidate else None,
        cdr=cdr,
        cdr_low=cdr_low,
        cdr_high=cdr_high,
        stored_measures=measure_contours(NerveHead(final_disc, final_cup)),
        drawn_disc=disc,
        drawn_cup=cup,
        cup_source=PERSON if cup is not None else "" if cdr is None else stored_cup_source,
        is_sampled=is_sampled or (is_unchanged and result.is_sampled),
    )
    return DraftDecision(
        decision=decision,
        saves_draft=any(part is not None for part in changes),
        cup=clipped_cup,
        warning=_get_manual_location_warning(case) if disc is None else "",
    )


def build_rejection(case: GradingCase) -> DraftDecision:
    """Build a decision that marks the photograph ungradable."""
    is_confirmation = case.result.status == UNGRADABLE
    reason = case.result.reason if is_confirmation else "a grader marked it ungradable"
    decision = _build_decision(
        case.result, GradingAction.REJECTED, status=UNGRADABLE, reason=reason
    )
    return DraftDecision(decision=decision)


def _build_decision(
    base_result: PhotographResult, action: GradingAction, **fields: Any
) -> PhotographResult:
    inherited_fields = (
        "photograph_id",
        "visit_id",
        "eye",
        "policy_id",
        "calibration",
        "evidence_id",
    )
    fields |= {name: getattr(base_result, name) for name in inherited_fields}
    return PhotographResult(grading_action=action, **fields)


def load_unchanged_case(
    store: Store, photograph_id: int, expected_id: int, person: str, as_of: int | None = None
) -> GradingCase:
    """Load the case; raise unless its current decision is still `expected_id`."""
    with store.read() as connection:
        case = load_case(connection, photograph_id, as_of)
    if case.current.decision_id != expected_id:
        raise _build_conflict_error(case.current, person)
    if not case.is_open_to_grading:
        raise OpticDiscError(f"A {case.current.status} file has nothing to grade. See its reason.")
    return case


def save_decision(
    store: Store, case: GradingCase, draft: DraftDecision, request: GradingRequest
) -> None:
    photograph_id = case.photograph_id
    with store.write() as connection:
        decision_id = record_decision(connection, case, draft.decision, request)
        if case.earlier_crop:
            preparations.archive_crop(connection, photograph_id, decision_id)
            preparations.restore_crop(connection, photograph_id, case.earlier_crop)
        if draft.saves_draft:
            is_sampled = draft.decision.grading_action == GradingAction.OUTLINED
            key = DraftKey(photograph_id, request.person, is_sampled)
            sessions.delete_draft(connection, key)


def record_decision(
    connection: Connection, case: GradingCase, decision: PhotographResult, request: GradingRequest
) -> int:
    """Store `decision` as current, with the request's author and hash; return its id."""
    decision = replace(decision, person=request.person, request_hash=request.request_hash)
    decision_id = decisions.replace_decision(
        connection, decision, expected_id=case.current.decision_id or 0
    )
    if decision_id is None:
        current = load_case(connection, case.photograph_id).current
        raise _build_conflict_error(current, request.person)
    audit_log.add_entry(
        connection,
        request.person,
        AuditEvent.DECISION,
        str(decision.grading_action or decision.status),
        photograph_id=case.photograph_id,
    )
    return decision_id


@contextmanager
def suppress_retry_conflict(
    store: Store, photograph_id: int, request: GradingRequest
) -> Iterator[None]:
    """Suppress the conflict of a retried request with its own first attempt."""
    try:
        yield
    except DecisionConflictError:
        with store.read() as connection:
            case = load_case(connection, photograph_id)
        first_attempt = next(
            (x for x in case.history if x.request_hash == request.request_hash), None
        )
        if first_attempt is None:
            raise
        if (
            first_attempt.grading_action != GradingAction.POINTED
            and first_attempt.decision_id != case.current.decision_id
        ):
            raise DecisionConflictError(
                f"Yours was saved, but {case.current.person or 'a new measurement'} has since "
                "replaced it. Look at it again."
            ) from None


def _build_conflict_error(current: PhotographResult, person: str) -> DecisionConflictError:
    if person and current.person == person:
        return DecisionConflictError(
            "Another decision in your name was saved first, so this one was not. Look at it again."
        )
    cause = (
        f"{current.person} decided on it" if current.person else "It was measured or fused again"
    )
    return DecisionConflictError(
        f"{cause} while you were looking, so yours was not saved. Look at it again."
    )


def _get_manual_location_warning(case: GradingCase) -> str:
    """The methods segment any region under a manual location, even one with no disc."""
    result = case.result
    has_manual_location = any(
        entry.grading_action == GradingAction.POINTED
        and (entry.decision_id or 0) < (result.decision_id or 0)
        for entry in case.history
    )
    if has_manual_location and (result.doubt or 0) > _MAX_MANUAL_LOCATION_ERROR_PROBABILITY:
        return "This was outlined where someone clicked, and it may be no disc at all."
    return ""


def _validate_disc_in_image(disc: Contour, result: PhotographResult) -> None:
    size_px = np.array([result.width_px or 0, result.height_px or 0])
    points = geometry.resample_contour(disc, 720)
    visible_points = points[np.all((points >= -0.5) & (points <= size_px - 0.5), axis=1)]
    min_height_px = _MIN_FRACTION_IN_IMAGE * geometry.get_height_px(disc)
    if not len(visible_points) or geometry.get_height_px(visible_points) < min_height_px:
        raise OpticDiscError(
            "The picture's edge cuts off the top or the bottom of this disc, so it has no vertical "
            "CDR. Drag the disc into the picture, or mark the photograph ungradable."
        )


def _validate_contour(name: str, contour: Contour, transform: CropTransform | None) -> None:
    if transform is None:
        raise OpticDiscError(
            "No disc was found, so there is nothing to drag. Click the disc first."
        )
    crop_points = transform.to_crop(contour)
    if not np.all((crop_points >= -1) & (crop_points <= CROP_SIZE_PX)):
        raise OpticDiscError(f"The {name} leaves the enlarged view. Click the true disc instead.")
    if np.ptp(crop_points, axis=0).min() < _MIN_SIDE_CROP_PX:
        raise OpticDiscError(f"The {name} is too small to measure. Drag it larger.")
    hull_px2 = cv2.contourArea(cv2.convexHull(contour))
    if not _MIN_SOLIDITY * hull_px2 < geometry.get_area_px2(contour) <= 1.01 * hull_px2:
        raise OpticDiscError(f"The {name} is folded or crosses itself. Draw it again.")


def describe_decision(decision: PhotographResult) -> str:
    if decision.person and decision.status == UNGRADABLE:
        return "Marked ungradable"
    if decision.disc is None:
        is_manual_location = decision.person and decision.status == REVIEW
        return (
            decision.reason.capitalize()
            if is_manual_location
            else f"{decision.status.capitalize()}: {decision.reason}"
        )
    if decision.person:
        verb = _VERBS.get(decision.grading_action, "Approved")
    else:
        verb = "Sent to review with" if decision.status == REVIEW else "Measured with"
    disc = _describe_contour("disc", decision.method)
    return f"{verb} {disc} and {_describe_contour('cup', decision.cup_source)}"


def _describe_contour(name: str, source: str) -> str:
    descriptions = {"": f"no {name}", PERSON: f"a drawn {name}", SUPPLIED: f"the supplied {name}"}
    return descriptions.get(source, f"{source.upper()}'s {name}")


def set_manual_disc_location(
    store: Store, case: GradingCase, xy_px: tuple[float, float], request: GradingRequest
) -> list[Step]:
    """Enqueue the photograph for measurement from the seed point; return the steps to publish."""
    (x_px, y_px), result, photograph_id = xy_px, case.result, case.photograph_id
    if not (-1 < x_px < (result.width_px or 0) and -1 < y_px < (result.height_px or 0)):
        raise OpticDiscError("That point lies outside the photograph. Click the disc's centre.")
    data, source = _load_best_image(store, case)
    # This decision is withdrawn in the same transaction. It stays in the history to record the
    # author and time of the manual location.
    decision = PhotographResult(
        photograph_id=photograph_id,
        status=REVIEW,
        grading_action=GradingAction.POINTED,
        reason=f"pointed at the disc, to be measured again from {source}",
    )
    with store.write() as connection:
        decision_id = record_decision(connection, case, decision, request)
        preparations.archive_crop(connection, photograph_id, decision_id)
        photographs.overwrite_original(connection, photograph_id, data)
        return job_queue.restart_photograph(connection, photograph_id, LIVE, seed_point_xy_px=xy_px)


def _load_best_image(store: Store, case: GradingCase) -> tuple[bytes, str]:
    """Return the best available encoded image, and a description of its source.

    The store keeps no bytes of a `measured` photograph, so try the file on disk, and then the
    preview.
    """
    photograph_id = case.photograph_id
    with store.read() as connection:
        stored_bytes = photographs.read_original(connection, photograph_id)
        stored_files = files.list_photograph_files(connection, photograph_id)
        previews = preparations.get_photograph_previews(connection, photograph_id)
    # Stored bytes that match no file's hash are the preview, from an earlier manual location.
    if stored_bytes and hashlib.sha256(stored_bytes).hexdigest() in {
        file.sha256 for file in stored_files
    }:
        return stored_bytes, _FILE_SOURCE
    for file in (file for file in stored_files if file.source in (RUN, SUBMIT, WATCH)):
        path = Path(file.origin, file.path)
        with suppress(OSError):
            data = path.read_bytes() if path.stat().st_size == file.size_bytes else b""
            if hashlib.sha256(data).hexdigest() == file.sha256:
                return data, _FILE_SOURCE
    if stored_bytes:
        return stored_bytes, _PREVIEW_SOURCE
    if previews is None:
        raise UnknownPhotographError(f"There is no photograph {photograph_id}. See the worklist.")
    # Resize to the original dimensions, the coordinate system of every contour.
    preview_bgr = cv2.imdecode(np.frombuffer(previews.preview_jpeg, np.uint8), cv2.IMREAD_COLOR)
    size_px = (case.result.width_px or 0, case.result.height_px or 0)
    resized_bgr = cv2.resize(np.asarray(preview_bgr), size_px, interpolation=cv2.INTER_CUBIC)
    return cv2.imencode(".jpg", resized_bgr)[1].tobytes(), _PREVIEW_SOURCE
