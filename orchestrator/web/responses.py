"""Page rendering, and query strings that preserve a list's filters."""

from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import Query, Request
from fastapi.responses import HTMLResponse, Response

from opticdisc.orchestrator.templates.rendering import templates
from opticdisc.orchestrator.web.auth import MAX_UPLOAD_BYTES
from opticdisc.orchestrator.web.filters import PageFilter
from opticdisc.shared.domain.records import CROP_SIZE_PX, CropTransform

PageFilterQuery = Annotated[PageFilter, Query()]


def render_page(request: Request, name: str, **variables: Any) -> Response:
    text = templates.get_template(f"{name}.html").render(
        user=request.state.user,
        store_key=request.app.state.session_manager.cookie_name,
        max_upload_mb=MAX_UPLOAD_BYTES // 2**20,
        **variables,
    )
    return HTMLResponse(text)


def make_attachment_headers(file_name: str) -> dict[str, str]:
    """A name that is not plain ASCII takes the extended parameter of RFC 6266."""
    encoded = quote(file_name, safe="")
    parameter = f'filename="{encoded}"' if encoded == file_name else f"filename*=UTF-8''{encoded}"
    return {"Content-Disposition": f"attachment; {parameter}"}


def build_query(filters: PageFilter, **changes: object) -> str:
    """Return the query string of the filters, without the position in the list."""
    names = set(PageFilter.model_fields) - {"after", "begun"}
    return encode_query(filters.model_dump(include=names) | changes)


def encode_query(fields: dict[str, object]) -> str:
    return "?" + urlencode({key: value for key, value in fields.items() if value not in ("", None)})


def get_crop_box(transform: CropTransform | None) -> tuple[float, float, float] | None:
    """Return the left, top and side of the crop, in the photograph's pixels."""
    if transform is None:
        return None
    half_px = transform.scale / 2
    side_px = CROP_SIZE_PX * transform.scale
    return transform.origin_x_px - half_px, transform.origin_y_px - half_px, side_px
