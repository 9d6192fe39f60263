"""The JSON API for files: submitting one, polling its result, and handling a failure."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Query, UploadFile
from fastapi.concurrency import run_in_threadpool

from opticdisc.orchestrator.intake.incoming import UPLOAD
from opticdisc.orchestrator.screening.eyes import flag_photographs
from opticdisc.orchestrator.screening.flags import NOT_ASSESSED, FlagResult
from opticdisc.orchestrator.web.api_rules import REJECT_UNKNOWN_PARAMETERS, describe_errors
from opticdisc.orchestrator.web.app_context import (
    NOT_FOUND_MESSAGE,
    AppContext,
    AppContextDep,
    CurrentUserDep,
    Id,
)
from opticdisc.orchestrator.web.auth import MAX_UPLOAD_BYTES, UPLOAD_PATH
from opticdisc.orchestrator.web.schemas import Result, Submission, Uploads
from opticdisc.orchestrator.web.session_manager import CurrentUser
from opticdisc.orchestrator.web.worklist import Entry
from opticdisc.shared.broker.steps import LIVE
from opticdisc.shared.domain.statuses import FAILED, PENDING
from opticdisc.shared.header import MAX_TEXT_LENGTH
from opticdisc.shared.metadata import parse_form_fields
from opticdisc.shared.store import audit_log, files, job_queue, photographs, result_reader
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.result_reader import FileResult

# Each route's `name` determines its operation id in the OpenAPI schema.
router = APIRouter(
    prefix=UPLOAD_PATH, dependencies=[REJECT_UNKNOWN_PARAMETERS], responses=describe_errors()
)

_POLL_INTERVAL_S = 0.05
_MAX_LISTED_UPLOADS = 200
WaitSeconds = Annotated[
    float, Query(ge=0, le=60, description="Wait up to this many seconds while it is `pending`.")
]


@router.post(
    "",
    name="submit",
    status_code=202,
    summary="Submit a photograph",
    description=f"A multipart form with one image or DICOM file of at most "
    f"{MAX_UPLOAD_BYTES // 2**20} MB. It is stored when the answer comes. What the form and the "
    "file leave out comes from the store's name pattern or manifest.",
    responses=describe_errors(410, 413),
)
async def submit_file(
    context: AppContextDep,
    user: CurrentUserDep,
    file: UploadFile,
    patient_id: Annotated[str, Form(max_length=MAX_TEXT_LENGTH)] = "",
    eye: Annotated[str, Form(description="`L` or `R`.")] = "",
    date: Annotated[str, Form(max_length=40, description="`2024-03-04` or `20240304`.")] = "",
    wait_s: WaitSeconds = 0,
) -> Submission:
    submission = await run_in_threadpool(_ingest_upload, context, user, file, patient_id, eye, date)
    return await get_submission(context, submission.file_id, wait_s) if wait_s else submission


@router.get("", name="listing", summary="List your uploads, the failures first")
def list_uploads(context: AppContextDep, user: CurrentUserDep) -> Uploads:
    with context.store.read() as connection:
        file_ids = files.list_upload_ids(connection, user.owner, _MAX_LISTED_UPLOADS)
        return Uploads(
            totals=files.count_upload_statuses(connection, user.owner),
            without_patient=files.count_uploads_without_patient(connection, user.owner),
            files=_load_submissions(context, connection, file_ids, include_contours=False),
        )


@router.post(
    "/clear", name="clear", status_code=204, summary="Take those with a result off that list"
)
def clear_uploads(context: AppContextDep, user: CurrentUserDep) -> None:
    with context.store.write() as connection:
        files.clear_finished_uploads(connection, user.owner)


@router.get(
    "/{file_id}",
    name="submission",
    summary="Get the result of a submitted file",
    responses=describe_errors(404),
)
async def get_submission(
    context: AppContextDep, file_id: Id, wait_s: WaitSeconds = 0
) -> Submission:
    deadline_s = time.monotonic() + wait_s
    while True:
        current = await run_in_threadpool(_load_submission, context, file_id)
        if current.result.status != PENDING or time.monotonic() >= deadline_s:
            return current
        await asyncio.sleep(_POLL_INTERVAL_S)


@router.post(
    "/{file_id}/retry",
    name="retry",
    status_code=202,
    summary="Measure a failed file again",
    responses=describe_errors(404),
)
def retry_file(context: AppContextDep, file_id: Id) -> Submission:
    with context.store.write() as connection:
        photograph_id = _load_file(connection, file_id).result.photograph_id or 0
        has_failed = photograph_id in photographs.list_failed_ids(connection)
        steps = job_queue.restart_photograph(connection, photograph_id, LIVE) if has_failed else []
    if not steps:
        raise HTTPException(422, "The store has nothing of this file to try again. Send it again.")
    context.dispatch(steps)
    return _load_submission(context, file_id)


@router.post(
    "/{file_id}/dismiss",
    name="dismiss",
    status_code=204,
    summary="Remove an upload that failed",
    responses=describe_errors(404),
)
def dismiss_file(context: AppContextDep, file_id: Id) -> None:
    with context.store.write() as connection:
        file = _load_file(connection, file_id)
        if (file.source, file.result.status) != (UPLOAD, FAILED):
            raise HTTPException(422, "Only an upload that failed can be dismissed.")
        if not files.delete_failed_file(connection, file_id):
            raise HTTPException(
                422, "A grader has worked on this one, or it awaits `opticdisc settle`. It stays."
            )
    context.dispatch([])


def _ingest_upload(
    context: AppContext, user: CurrentUser, file: UploadFile, *fields: str
) -> Submission:
    metadata = parse_form_fields(*fields)
    if not context.intake.has_capacity(LIVE):
        raise HTTPException(503, "The backlog is full. Send the file again later.")
    name = (file.filename or "upload")[-MAX_TEXT_LENGTH:]
    result = context.intake.ingest_upload(
        file.file.read(), name, metadata, person=user.person, owner=user.owner
    )
    if result.file_id is None:
        raise HTTPException(410, "This photograph was removed by `opticdisc forget`.")
    context.dispatch(list(result.steps))
    with context.store.write() as connection:
        audit_log.add_entry(connection, user.person, AuditEvent.UPLOAD, file_id=result.file_id)
    return _load_submission(context, result.file_id)


def _load_file(connection: Connection, file_id: int) -> FileResult:
    if not (matches := result_reader.list_file_results(connection, [file_id])):
        raise HTTPException(404, NOT_FOUND_MESSAGE)
    return matches[0]


def _load_submission(context: AppContext, file_id: int) -> Submission:
    with context.store.read() as connection:
        if not (
            matches := _load_submissions(context, connection, [file_id], include_contours=True)
        ):
            raise HTTPException(404, NOT_FOUND_MESSAGE)
    return matches[0]


def _load_submissions(
    context: AppContext, connection: Connection, file_ids: list[int], *, include_contours: bool
) -> list[Submission]:
    files = {file.file_id: file for file in result_reader.list_file_results(connection, file_ids)}
    measured_ids = [
        file.result.photograph_id or 0 for file in files.values() if file.result.cdr is not None
    ]
    flags = (
        flag_photographs(connection, context.get_current_policy(connection), measured_ids)
        if measured_ids
        else {}
    )

    def build_submission(file: FileResult) -> Submission:
        flag_result = flags.get(file.result.photograph_id or 0, FlagResult(NOT_ASSESSED))
        entry = Entry(path=file.path, result=file.result, flag_result=flag_result)
        result = Result.from_entry(entry, include_contours=include_contours)
        return Submission(file_id=file.file_id, duplicate_of=file.duplicate_of, result=result)

    return [build_submission(files[file_id]) for file_id in file_ids if file_id in files]
