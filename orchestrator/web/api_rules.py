"""Rules for all JSON API routes: the error responses, and rejection of unknown parameters."""

from collections.abc import Iterable
from typing import Any

from fastapi import Depends, HTTPException, Request
from pydantic import BaseModel

from opticdisc.orchestrator.web.auth import MAX_JSON_BYTES, MAX_UPLOAD_BYTES

_COMMON_ERROR_CODES = (401, 403, 422, 503)
ERROR_DESCRIPTIONS = {
    401: "The token is missing or wrong.",
    403: "Your role does not allow this call.",
    404: "There is nothing with that id.",
    409: "The `decision_id` or `revision` that you sent is no longer current.",
    410: "This photograph was removed by `opticdisc forget`.",
    413: f"The body is over {MAX_JSON_BYTES // 2**10} KB of JSON, or a file over "
    f"{MAX_UPLOAD_BYTES // 2**20} MB.",
    422: "A parameter or field is unknown, missing or impossible.",
    503: "The store cannot be reached or, for an upload, the backlog is full. Try again.",
}


class Error(BaseModel):
    """The body of every error."""

    detail: str


def describe_errors(*codes: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI responses for `codes`, by default `_COMMON_ERROR_CODES`."""
    codes = codes or _COMMON_ERROR_CODES
    return {code: {"description": ERROR_DESCRIPTIONS[code], "model": Error} for code in codes}


async def _reject_unknown_parameters(request: Request) -> None:
    """If ignored, a misspelt filter would match all patients, and a misspelt field be lost."""
    schema = request.app.openapi()
    method = "get" if request.method == "HEAD" else request.method.lower()
    operation = schema["paths"][request.scope["route"].path][method]
    allowed_names = [
        parameter["name"]
        for parameter in operation.get("parameters", ())
        if parameter["in"] == "query"
    ]
    _validate_names("query parameter", request.query_params.multi_items(), allowed_names)
    if form := operation.get("requestBody", {}).get("content", {}).get("multipart/form-data"):
        fields = schema["components"]["schemas"][form["schema"]["$ref"].rpartition("/")[2]]
        _validate_names(
            "form field", (await request.form()).multi_items(), list(fields["properties"])
        )


def _validate_names(
    kind: str, items: Iterable[tuple[str, object]], allowed_names: list[str]
) -> None:
    seen_names = set()
    for name, _ in items:
        if name not in allowed_names:
            allowed_text = ", ".join(allowed_names) or "none"
            raise HTTPException(
                422,
                f"{name[:64]}: there is no such {kind}. This call takes {allowed_text}; see /docs.",
            )
        if name in seen_names:
            raise HTTPException(422, f"{name}: send only one with each request.")
        seen_names.add(name)


async def _reject_empty_patient_id(request: Request) -> None:
    """If ignored, a client's unset variable would match all patients."""
    if not all(value.strip() for value in request.query_params.getlist("patient_id")):
        raise HTTPException(422, "patient_id: it is empty. Give a patient's id.")


REJECT_EMPTY_PATIENT_ID = Depends(_reject_empty_patient_id)
REJECT_UNKNOWN_PARAMETERS = Depends(_reject_unknown_parameters)
