"""A result's image with burned-in text, for viewers that show neither SEG nor SR."""

import textwrap

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from opticdisc.orchestrator.contours import draw_contour
from opticdisc.orchestrator.pacs.report_data import NOTICE, ReportData
from opticdisc.shared.domain.records import CROP_SIZE_PX, Rgb

_PANEL_PX = 448
_MARGIN_PX = 14
# From Okabe and Ito's palette, which colour-blind readers can distinguish.
DISC_RGB, CUP_RGB = (0, 158, 115), (0, 114, 178)
_WHITE, _GREY, _YELLOW = (255, 255, 255), (200, 200, 200), (240, 228, 66)


def render_overlay(report_data: ReportData) -> Rgb:
    """Return the whole photograph beside its disc, above the result's text."""
    lines = [(line, 22, _WHITE) for line in textwrap.wrap(report_data.headline, 76)]
    lines += [(line, 16, _WHITE) for line in textwrap.wrap(report_data.recommendation, 108)]
    legend = " Outer line: disc. Inner line: cup." if report_data.version.has_measurements else ""
    lines += [(line, 16, _GREY) for line in textwrap.wrap(report_data.remarks + legend, 108)]
    lines.append((NOTICE, 16, _YELLOW))
    text_px = sum(size_px + 8 for _, size_px, _ in lines) + 2 * _MARGIN_PX
    page = Image.new("RGB", (2 * _PANEL_PX, _PANEL_PX + text_px))
    panels = _render_panels(report_data)
    for index, panel in enumerate(panels):
        left_px = index * _PANEL_PX + (2 - len(panels)) * _PANEL_PX // 2
        page.paste(ImageOps.pad(Image.fromarray(panel), (_PANEL_PX, _PANEL_PX)), (left_px, 0))
    canvas, top_px = ImageDraw.Draw(page), _PANEL_PX + _MARGIN_PX
    for line, size_px, colour in lines:
        canvas.text((_MARGIN_PX, top_px), line, colour, ImageFont.load_default(size_px))
        top_px += size_px + 8
    return np.asarray(page)


def _render_panels(report_data: ReportData) -> list[Rgb]:
    if (previews := report_data.previews) is None:
        return []
    result, transform = report_data.result, previews.transform
    overview = _decode_panel(previews.preview_jpeg)
    if not (report_data.version.has_measurements and previews.detail_jpeg and transform):
        return [overview]
    detail = _decode_panel(previews.detail_jpeg)
    for contour, colour in ((result.disc, DISC_RGB), (result.cup_in_disc, CUP_RGB)):
        assert contour is not None
        scale = _PANEL_PX / max(result.width_px or 1, result.height_px or 1)
        draw_contour(overview, contour, scale, colour, 1)
        draw_contour(detail, transform.to_crop(contour), _PANEL_PX / CROP_SIZE_PX, colour, 2)
    return [overview, detail]


def _decode_panel(jpeg: bytes) -> Rgb:
    rgb = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert rgb is not None
    scale = _PANEL_PX / max(rgb.shape[:2])
    size_px = [max(1, round(side_px * scale)) for side_px in rgb.shape[1::-1]]
    return cv2.resize(rgb, size_px, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
