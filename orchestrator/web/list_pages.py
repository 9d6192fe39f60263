"""The lists of patients, visits and eyes, as pages and as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response, StreamingResponse

from opticdisc.orchestrator.export.results_csv import COLUMNS, LAST_COLUMNS, to_result_row
from opticdisc.orchestrator.screening import capacity
from opticdisc.orchestrator.screening.summaries import (
    CHANGE_COLUMNS,
    EYE_COLUMNS,
    PATIENT_COLUMNS,
    VISIT_COLUMNS,
)
from opticdisc.orchestrator.web import worklist
from opticdisc.orchestrator.web.app_context import AppContext, AppContextDep, CurrentUserDep
from opticdisc.orchestrator.web.filters import ListFilter
from opticdisc.orchestrator.web.responses import (
    PageFilterQuery,
    encode_query,
    get_crop_box,
    make_attachment_headers,
    render_page,
)
from opticdisc.orchestrator.web.summary_lists import (
    ListName,
    build_summary_query,
    get_due_step,
    list_retake_causes,
)
from opticdisc.shared.broker.steps import split_into_chunks
from opticdisc.shared.dates import get_today
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.spreadsheet import escape_formula
from opticdisc.shared.store import preparations, unassigned
from opticdisc.shared.store.summaries import SummaryQuery
from opticdisc.shared.store.worklist import WorklistPosition

router = APIRouter(include_in_schema=False)

ListFilterQuery = Annotated[ListFilter, Query()]

_PAGE_ROWS = 50
_CSV_CHUNK_ROWS = 500
_CSV_COLUMNS = {"visits": VISIT_COLUMNS, "eyes": (*EYE_COLUMNS, *CHANGE_COLUMNS)}


@router.get("/patients")
def show_patients(request: Request, context: AppContextDep, filters: ListFilterQuery) -> Response:
    return _render_list(request, context, "patients", filters)


@router.get("/overdue")
def show_overdue(request: Request, context: AppContextDep, filters: ListFilterQuery) -> Response:
    return _render_list(request, context, "overdue", filters)


@router.get("/retakes")
def show_retakes(request: Request, context: AppContextDep, filters: ListFilterQuery) -> Response:
    return _render_list(request, context, "retakes", filters)


@router.get("/visits")
def show_visits(request: Request, context: AppContextDep, filters: ListFilterQuery) -> Response:
    return _render_list(request, context, "visits", filters)


@router.get("/eyes")
def show_eyes(request: Request, context: AppContextDep, filters: ListFilterQuery) -> Response:
    return _render_list(request, context, "eyes", filters)


@router.get("/unassigned")
def show_unassigned(
    request: Request, context: AppContextDep, start: Annotated[int, Query(ge=0, lt=2**31)] = 0
) -> Response:
    with context.store.read() as connection:
        ids = unassigned.list_photograph_ids(connection, start, _PAGE_ROWS)
        positions = [WorklistPosition(cursor="", photograph_id=id_) for id_ in ids]
        transforms = preparations.get_crop_transforms(connection, ids)
        return render_page(
            request,
            "unassigned",
            entries=worklist.load_entries(
                connection, positions, context.get_current_policy(connection)
            ),
            crop_boxes={id_: get_crop_box(transform) for id_, transform in transforms.items()},
            start=start,
            page_rows=_PAGE_ROWS,
            total=unassigned.count_photographs(connection),
            build_query=lambda **fields: encode_query(fields),
        )


@router.get("/photographs.csv")
def download_photographs(
    context: AppContextDep, user: CurrentUserDep, filters: PageFilterQuery
) -> Response:
    def iter_rows() -> Iterator[dict[str, Any]]:
        policy, after = context.load_policy(), ""
        while after is not None:
            with context.store.read() as connection:
                listing = worklist.Listing(connection, filters, policy, user.owner)
                positions, after = listing.get_page(after, _CSV_CHUNK_ROWS)  # type: ignore[assignment]
                entries = worklist.load_entries(connection, positions, policy)
            for entry in entries:
                yield to_result_row(entry.result) | {
                    "file": entry.path,
                    "flag": entry.flag_result.flag,
                }

    export_only_columns = ("duplicate_of", "folder", "mask", "overlay")
    columns = [name for name in COLUMNS if name not in (*export_only_columns, *LAST_COLUMNS)]
    return _stream_csv("photographs", [*columns, "flag", *LAST_COLUMNS], iter_rows())


@router.get("/{name}.csv")
def download_summaries(
    context: AppContextDep, name: ListName, filters: ListFilterQuery
) -> Response:
    context.summaries.refresher.refresh_summaries()
    rows = build_summary_query(context.store, name, filters).iter_rows()
    columns = _CSV_COLUMNS.get(name, PATIENT_COLUMNS)
    return _stream_csv(name, columns, (row._asdict() for row in rows))


def _render_list(
    request: Request, context: AppContext, name: ListName, filters: ListFilter
) -> Response:
    stale_count = context.summaries.wait_for_refresh()
    summaries = build_summary_query(context.store, name, filters)
    rows = summaries.get_page(filters.start, _PAGE_ROWS)
    with context.store.read() as connection:
        policy = context.get_current_policy(connection)
        unassigned_count = unassigned.count_photographs(connection)

    def build_list_query(**changes: object) -> str:
        return encode_query(filters.model_dump(exclude={"start"}) | changes)

    return render_page(
        request,
        name,
        filters=filters,
        build_query=build_list_query,
        rows=rows,
        retake_causes=list_retake_causes(context.store, rows) if name == "retakes" else {},
        page_rows=_PAGE_ROWS,
        counts=summaries.count_by_category(),
        stale_count=stale_count,
        unassigned_count=unassigned_count,
        today=get_today(),
        get_due_step=get_due_step,
        limits=policy.flags,
        simulation=_simulate_limit(summaries, filters) if name == "patients" else None,
    )


def _simulate_limit(summaries: SummaryQuery, filters: ListFilter) -> dict[str, Any] | None:
    """Count the referrals under `filters.cdr_limit`, or under `filters.capacity`."""
    if filters.cdr_limit is None and not filters.capacity:
        return None
    if not filters.capacity:
        field_name, threshold = "max_referring_limit", filters.cdr_limit or 0
        counts = summaries.count_by_value(field_name)
    elif filters.cdr_limit is not None:
        return {"error": "Try a capacity or a CDR limit, one at a time."}
    else:
        counts = summaries.count_by_value(field_name := "referral_margin")
        try:
            threshold = capacity.find_min_margin(counts, filters.capacity)
        except OpticDiscError as error:
            return {"error": str(error)}
    count = capacity.count_referred(counts, threshold)
    return {"error": "", "field_name": field_name, "limit": threshold, "referred_count": count}


def _stream_csv(name: str, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> Response:
    def format_rows(cells: Iterable[Iterable[Any]]) -> str:
        csv.writer(text := io.StringIO()).writerows(cells)
        return text.getvalue()

    def iter_chunks() -> Iterator[str]:
        yield format_rows([columns])
        for chunk in split_into_chunks(rows, _CSV_CHUNK_ROWS):
            yield format_rows([escape_formula(row[column]) for column in columns] for row in chunk)

    return StreamingResponse(
        iter_chunks(), media_type="text/csv", headers=make_attachment_headers(f"{name}.csv")
    )
