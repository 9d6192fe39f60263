"""The measures of a segmentation mask from any source."""

from opticdisc.api.arguments import ImageSource, parse_eye_argument, read_content
from opticdisc.shared.domain import geometry, measures
from opticdisc.shared.domain.measures import RATIO_DIGITS, MeasureContext
from opticdisc.shared.domain.nerve_head import NerveHead
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.images.nerve_masks import read_nerve_mask

_MIN_COMPONENT_FRACTION = 0.9


def measure(mask: ImageSource, *, eye: str | None = None) -> dict[str, float | None]:
    """Return the measures of a mask (0 background, 128 rim, 255 cup), by their column names.

    The nasal and temporal measures need `eye`, and assume an unrotated, unmirrored image.
    """
    context, head = MeasureContext(eye=parse_eye_argument(eye)), _read_nerve_head(mask)
    cdr = (
        None
        if head.cup is None
        else round(head.compute_ratio(geometry.get_height_px), RATIO_DIGITS)
    )
    return {"cdr": cdr, **measures.complete_measures(measures.measure_contours(head), context)}


def rim_profile(mask: ImageSource, *, eye: str) -> dict[int, float] | None:
    """Return what `Result.rim_profile` does, from a mask."""
    return measures.compute_rim_profile(
        _read_nerve_head(mask), MeasureContext(eye=parse_eye_argument(eye))
    )


def _read_nerve_head(source: ImageSource) -> NerveHead:
    mask = read_nerve_mask(read_content(source))
    parts = {"disc": (mask.disc, mask.disc_pixels), "cup": (mask.cup, mask.cup_pixels)}
    for name, (contour, pixels) in parts.items():
        min_area_px2 = _MIN_COMPONENT_FRACTION * pixels.sum() - 1
        if contour is not None and geometry.get_area_px2(contour) < min_area_px2:
            raise OpticDiscError(f"the mask's {name} is in several pieces; keep only the true one")
    return NerveHead(mask.disc, mask.cup)
