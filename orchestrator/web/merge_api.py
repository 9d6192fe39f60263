"""The patient page's requests for merging two patients, and for undoing that."""

from fastapi import APIRouter
from pydantic import BaseModel

from opticdisc.orchestrator.review import merges
from opticdisc.orchestrator.screening.history import find_patient_id
from opticdisc.orchestrator.web.app_context import AppContextDep, NamedUserDep
from opticdisc.orchestrator.web.filters import PatientText
from opticdisc.shared.store.merges import list_merges

router = APIRouter(prefix="/api/page/merges", include_in_schema=False)


class MergeRequest(BaseModel):
    old_id: PatientText
    new_id: PatientText


@router.get("")
def get_merges(context: AppContextDep, patient_id: PatientText) -> dict[str, object]:
    """It is separate from the page, since the search for likely merges scans the store."""
    with context.store.read() as connection:
        patient_id = find_patient_id(connection, patient_id)
        history = list_merges(connection, patient_id)
    return {
        "history": [merge._asdict() for merge in history],
        "likely": [
            merge._asdict() for merge in merges.list_likely_merges(context.store, patient_id)
        ],
    }


@router.post("/question")
def describe_merge(context: AppContextDep, body: MergeRequest) -> str:
    return merges.describe_merge(context.store, body.old_id, body.new_id)


@router.post("")
def merge_patients(context: AppContextDep, user: NamedUserDep, body: MergeRequest) -> str:
    surviving_id = merges.merge_patients(context.store, body.old_id, body.new_id, user.person)
    context.dispatch([])
    return surviving_id


@router.post("/undo", status_code=204)
def undo_merge(context: AppContextDep, user: NamedUserDep, body: MergeRequest) -> None:
    merges.undo_merge(context.store, body.old_id, body.new_id, user.person)
    context.dispatch([])
