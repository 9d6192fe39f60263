"""The review page's internal API: its session, drafts, review locks and change polling."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from opticdisc.orchestrator.web.app_context import (
    NOT_FOUND_MESSAGE,
    AppContext,
    AppContextDep,
    CurrentUserDep,
    Id,
)
from opticdisc.orchestrator.web.schemas import OutlineChanges
from opticdisc.orchestrator.web.session_manager import MAX_NAME_LENGTH, CurrentUser, sanitize_name
from opticdisc.shared.store import result_reader, sessions
from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.patients import get_latest_ids
from opticdisc.shared.store.sessions import DraftKey, copy_drafts

router = APIRouter(prefix="/api/page", include_in_schema=False)

TabId = Annotated[str, Query(pattern=r"^\w{1,32}$")]


class UserName(BaseModel):
    person: str = Field(max_length=MAX_NAME_LENGTH)


class LockStatus(BaseModel):
    """The current decision of an open photograph, and any other user who has it locked."""

    decision_id: int | None
    decided_by: str
    also_open_by: str


@router.get("/name")
def get_user_name(user: CurrentUserDep) -> UserName:
    return UserName(person=user.person)


@router.post("/name")
def set_user_name(context: AppContextDep, user: CurrentUserDep, body: UserName) -> UserName:
    if user.has_account or not user.login:
        raise HTTPException(422, "Your name comes from your login, and cannot be changed here.")
    if not (person := sanitize_name(body.person)):
        raise HTTPException(422, "Type your name.")
    if user.person:
        # Copied, not moved: the new name may be a correction, or another grader's.
        copy_drafts(context.store, user.person, person)
    sessions.set_session_user(context.store, user.login, person)
    return UserName(person=person)


@router.post("/logout", status_code=204)
def log_out(
    request: Request, response: Response, context: AppContextDep, user: CurrentUserDep
) -> None:
    sessions.delete_session(context.store, user.login)
    response.delete_cookie(request.app.state.session_manager.cookie_name)


@router.post("/photographs/{photograph_id}/draft", status_code=204)
def save_draft(
    context: AppContextDep, user: CurrentUserDep, photograph_id: Id, changes: OutlineChanges
) -> None:
    with context.store.write() as connection:
        if not result_reader.list_flag_inputs(connection, [photograph_id]):
            raise HTTPException(404, NOT_FOUND_MESSAGE)
        key = DraftKey(photograph_id, user.owner, changes.sampled)
        sessions.save_draft(connection, key, changes.draft)


@router.post("/photographs/{photograph_id}/hold")
def renew_lock(
    context: AppContextDep, user: CurrentUserDep, photograph_id: Id, tab: TabId
) -> LockStatus:
    with context.store.read() as connection:
        if not (measurements := result_reader.list_flag_inputs(connection, [photograph_id])):
            raise HTTPException(404, NOT_FOUND_MESSAGE)
    context.review_locks.acquire_lock(user, photograph_id, tab)
    return LockStatus(
        decision_id=measurements[0].decision_id,
        decided_by=measurements[0].person or "",
        also_open_by=context.review_locks.get_other_holders(user).get(photograph_id, ""),
    )


@router.post("/photographs/{photograph_id}/release", status_code=204)
def release_lock(
    context: AppContextDep, user: CurrentUserDep, photograph_id: Id, tab: TabId
) -> None:
    context.review_locks.release_lock(user, photograph_id, tab)


@router.get("/stamp")
def get_worklist_etag(context: AppContextDep, user: CurrentUserDep) -> str:
    with context.store.read() as connection:
        return compute_worklist_etag(context, connection, user)


def compute_worklist_etag(context: AppContext, connection: Connection, user: CurrentUser) -> str:
    """Return a token that changes whenever the worklist shown to `user` may have changed."""
    locked_ids = sorted(context.review_locks.get_other_holders(user))
    return "-".join(map(str, (*get_latest_ids(connection), *locked_ids)))
