"""Rendering the masks and overlays of an export."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import simplejpeg

from opticdisc.orchestrator.contours import draw_contour
from opticdisc.orchestrator.export.masks import encode_mask_png
from opticdisc.shared.domain.records import CROP_SIZE_PX
from opticdisc.shared.domain.statuses import REVIEW
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import preparations
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.preparations import Previews

# BGR. Distinguishable from each other and from a fundus with any colour vision deficiency.
_DISC_COLOUR, _CUP_COLOUR, _WHITE = (255, 229, 0), (160, 30, 20), (255, 255, 255)
_CAPTION_PX = 24


@dataclass(frozen=True, kw_only=True)
class RenderRequest:
    """The files to write for one input file. A result without a disc gets no mask."""

    result: PhotographResult
    mask: Path
    overlay: Path


def render_images(store: Store, requests: list[RenderRequest]) -> None:
    """Render and write the mask and the overlay of each request."""
    with store.read() as connection:
        ids = [request.result.photograph_id or 0 for request in requests]
        previews_by_id = preparations.get_previews(connection, ids)
    for request in requests:
        result = request.result
        # The photograph may have been erased since its result was read.
        if (previews := previews_by_id.get(result.photograph_id or 0)) is None:
            continue
        if result.disc is not None and result.width_px and result.height_px:
            png = encode_mask_png(
                result.width_px, result.height_px, result.disc, result.cup_in_disc
            )
            _write_file(request.mask, png)
        _write_file(request.overlay, render_overlay_jpeg(previews, result))


def render_overlay_jpeg(previews: Previews, result: PhotographResult) -> bytes:
    jpeg = previews.detail_jpeg or previews.preview_jpeg
    if result.disc is None:
        return jpeg
    bgr = simplejpeg.decode_jpeg(jpeg, "BGR")
    height_px, width_px = bgr.shape[:2]
    for contour, colour in ((result.disc, _DISC_COLOUR), (result.cup_in_disc, _CUP_COLOUR)):
        if contour is None:
            continue
        if previews.transform is None:
            draw_contour(bgr, contour, width_px / (result.width_px or width_px), colour)
        else:
            draw_contour(bgr, previews.transform.to_crop(contour), width_px / CROP_SIZE_PX, colour)
    bgr[-_CAPTION_PX:] >>= 2
    font, origin_px = cv2.FONT_HERSHEY_SIMPLEX, (8, height_px - 7)
    cv2.putText(bgr, _format_caption(result), origin_px, font, 0.48, _WHITE, 1, cv2.LINE_AA)
    return simplejpeg.encode_jpeg(bgr, 90, "BGR", "420")


def _format_caption(result: PhotographResult) -> str:
    text = "no cup" if result.cdr is None else f"CDR {result.cdr:.2f}"
    if result.cdr_low is not None and result.cdr_high is not None:
        text += f" ({result.cdr_low:.2f} to {result.cdr_high:.2f})"
    text += f"   {'grader' if result.person else result.method}"
    return f"{text}   REVIEW" if result.status == REVIEW else text


def _write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
