"""A patient's report on one A4 page, as a self-contained HTML file."""

import base64
import time

from opticdisc.orchestrator.export.pseudonyms import Pseudonyms
from opticdisc.orchestrator.screening.disc_view import get_disc_views
from opticdisc.orchestrator.screening.eyes import EyeAssessment
from opticdisc.orchestrator.screening.history import PatientHistory
from opticdisc.orchestrator.templates.rendering import templates
from opticdisc.shared.store import preparations
from opticdisc.shared.store.database import Store


def render_patient_report(store: Store, history: PatientHistory, *, anonymous: bool = False) -> str:
    eyes = _select_eyes(history)
    measurements = [eye.measurement for eye in eyes]
    measurements += [eye.change.previous for eye in eyes if eye.change.previous]
    ids = [measurement.photograph_id for measurement in measurements if measurement.photograph_id]
    with store.read() as connection:
        views, previews_by_id = (
            get_disc_views(connection, ids),
            preparations.get_previews(connection, ids),
        )
    # A camera may have printed a name in the corner of the whole photograph.
    jpegs = {
        id_: previews.detail_jpeg or (None if anonymous else previews.preview_jpeg)
        for id_, previews in previews_by_id.items()
    }
    pseudonym = Pseudonyms(store.get_secret()).derive_id("patient", history.patient_id)
    return templates.get_template("sheet.html").render(
        history=history,
        patient_id=pseudonym if anonymous else history.patient_id,
        name="" if anonymous else history.name,
        anonymous=anonymous,
        eyes=eyes,
        views=views,
        image_urls={
            id_: f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
            for id_, jpeg in jpegs.items()
            if jpeg
        },
        created_at=time.time(),
    )


def _select_eyes(history: PatientHistory) -> list[EyeAssessment]:
    """Return at most two: the latest of each laterality, or the last visit's largest CDRs."""
    unlabelled = [eye for eye in history.days[-1].eyes if not eye.measurement.eye]
    unlabelled.sort(key=lambda eye: eye.measurement.cdr or 0, reverse=True)
    latest = [eye for laterality in "RL" for eye in history.list_eyes(laterality)[-1:]]
    if unlabelled and all(eye.measurement.sort_date < history.days[-1].sort_date for eye in latest):
        return unlabelled[:2]
    return [*latest, *unlabelled][:2]
