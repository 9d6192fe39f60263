"""A patient's page, its comparison of two visits, and the patient's sheet."""

import re
from typing import NamedTuple

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse, Response

from opticdisc.orchestrator.export.patient_report import render_patient_report
from opticdisc.orchestrator.review.referrals import MAX_NOTE_LENGTH
from opticdisc.orchestrator.screening.disc_view import DiscView, get_disc_views
from opticdisc.orchestrator.screening.eyes import EyeAssessment
from opticdisc.orchestrator.screening.history import PatientHistory
from opticdisc.orchestrator.screening.summaries import summarise_patient
from opticdisc.orchestrator.templates.rendering import templates
from opticdisc.orchestrator.web.app_context import AppContextDep
from opticdisc.orchestrator.web.filters import PatientText
from opticdisc.orchestrator.web.responses import make_attachment_headers, render_page
from opticdisc.orchestrator.web.summary_lists import get_due_step
from opticdisc.shared.dates import get_today
from opticdisc.shared.results import EyeMeasurement

router = APIRouter(include_in_schema=False)

# A placeholder id such as ANON may be shared by a whole archive.
_MAX_IMAGES = 200
_MAX_FILE_NAME_ID_LENGTH = 48


class Comparison(NamedTuple):
    """Two visits of one eye."""

    reference: EyeMeasurement
    current: EyeMeasurement
    # From the image of `reference` to that of `current`; None if they did not register.
    matrix: list[float] | None


class Progression(NamedTuple):
    """What the page shows of one eye over time."""

    laterality: str
    # The latest visit that has a baseline.
    trend_eye: EyeAssessment | None
    # The visits that have an image of the disc, oldest first.
    visits: list[EyeMeasurement]
    comparison: Comparison | None


@router.get("/patient")
def show_patient(request: Request, context: AppContextDep, patient_id: PatientText) -> Response:
    history = context.load_patient_history(patient_id)
    with context.store.read() as connection:
        views = get_disc_views(connection, _list_latest_photograph_ids(history))
    summary = summarise_patient(history)
    return render_page(
        request,
        "patient",
        history=history,
        views=views,
        summary=summary,
        due_step=get_due_step(summary),
        today=get_today(),
        max_note_length=MAX_NOTE_LENGTH,
        progressions=[_build_progression(history, laterality, views) for laterality in "RL"],
    )


@router.get("/api/page/comparison")
def render_comparison(
    context: AppContextDep, patient_id: PatientText, reference_id: int, current_id: int
) -> str:
    """Return the HTML of the flicker figure for two of the patient's photographs."""
    history = context.load_patient_history(patient_id)
    measurements = {eye.measurement.photograph_id: eye.measurement for eye in history.eyes}
    ids = [id_ for id_ in (reference_id, current_id) if id_ in measurements]
    with context.store.read() as connection:
        views = get_disc_views(connection, ids)
    if not {reference_id, current_id} <= views.keys():
        raise HTTPException(404, "This patient's visits have changed. Load the page again.")
    comparison = _compare_visits(history, measurements[reference_id], measurements[current_id])
    return templates.get_template("flicker.html").render(comparison=comparison, views=views)


@router.get("/patient/sheet")
def download_sheet(context: AppContextDep, patient_id: PatientText) -> Response:
    history = context.load_patient_history(patient_id)
    safe_id = re.sub(r"[^\w-]+", "_", history.patient_id)[:_MAX_FILE_NAME_ID_LENGTH]
    return HTMLResponse(
        render_patient_report(context.store, history),
        headers=make_attachment_headers(f"sheet-{safe_id}-{history.days[-1].sort_date}.html"),
    )


def _list_latest_photograph_ids(history: PatientHistory) -> list[int]:
    eyes = (eye for day in reversed(history.days) for eye in day.eyes)
    measurements = (item for eye in eyes for item in (eye.measurement, *eye.repeats))
    return [item.photograph_id for item in measurements if item.photograph_id][:_MAX_IMAGES]


def _build_progression(
    history: PatientHistory, laterality: str, views: dict[int, DiscView]
) -> Progression:
    """The comparison opens on the latest visit and its baseline, or else an earlier visit."""
    eyes = history.list_eyes(laterality)
    trend_eye = next((eye for eye in reversed(eyes) if eye.trend.baseline), None)
    ids_with_detail = {id_ for id_, view in views.items() if view.has_detail}
    eyes = [eye for eye in eyes if eye.measurement.photograph_id in ids_with_detail]
    visits, comparison = [eye.measurement for eye in eyes], None
    if len(eyes) > 1:
        candidates = (eyes[-1].trend.baseline, eyes[-1].change.previous)
        reference = next(
            (x for x in candidates if x and x.photograph_id in ids_with_detail), visits[-2]
        )
        comparison = _compare_visits(history, reference, visits[-1])
    return Progression(laterality, trend_eye, visits, comparison)


def _compare_visits(
    history: PatientHistory, reference: EyeMeasurement, current: EyeMeasurement
) -> Comparison:
    if reference.photograph_id == current.photograph_id:
        return Comparison(reference, current, None)
    matrix = history.registrar.register_pair(current, reference).matrix
    history.registrar.save()
    return Comparison(reference, current, matrix)
