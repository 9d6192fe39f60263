"""The templates and their filters, for the served pages and for report.html."""

from datetime import UTC, datetime
from pathlib import Path

import jinja2

from opticdisc.orchestrator.screening.actions import ACTIONS
from opticdisc.orchestrator.screening.change import CHANGES
from opticdisc.orchestrator.screening.flags import FLAGS
from opticdisc.shared.domain.measures import MEASURES
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.domain.referrals import GRADER_REASONS, OUTCOMES, REFERRAL_STATUSES
from opticdisc.shared.domain.statuses import STATUS_ORDER
from opticdisc.shared.store.worklist import MAX_DATE, MIN_DATE, EntryCount

STATIC_DIR = Path(__file__).with_name("static")
NOTICE = "A research tool, not a diagnosis. It does not exclude glaucoma."


def _format_ratio(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.2f}"


def _format_points(contour: Contour, max_points: int = 96) -> str:
    """Return the `points` of an SVG polygon."""
    return " ".join(
        f"{x:.1f},{y:.1f}" for x, y in contour[:: -(-len(contour) // max_points)].tolist()
    )


def get_line_style(method_number: int) -> str:
    """Return the classes of a method's line. 4 colours and 4 dashes distinguish 16 methods."""
    cycle, colour = divmod(method_number - 1, 4)
    return f"ink-{colour} dash-{(colour + cycle) % 4}"


def _format_timestamp(epoch_s: float) -> str:
    return f"{datetime.fromtimestamp(epoch_s, UTC).astimezone():%Y-%m-%d %H:%M %Z}"


def _format_count(count: EntryCount) -> str:
    return f"{count.entries:,}{'' if count.is_exact else '+'}"


def _capitalise_first(text: str) -> str:
    return text[:1].upper() + text[1:]


templates = jinja2.Environment(
    # report.html inlines the stylesheet and scripts.
    loader=jinja2.FileSystemLoader([Path(__file__).parent, STATIC_DIR]),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {
    "ratio": _format_ratio,
    "signed": "{:+z.2f}".format,
    "points": _format_points,
    "line_style": get_line_style,
    "timestamp": _format_timestamp,
    "capfirst": _capitalise_first,
    "humanize": lambda name: _capitalise_first(name).replace("_", " "),
    "count_text": _format_count,
    "thousands": "{:,}".format,
}
templates.globals |= {
    "NOTICE": NOTICE,
    "MEASURES": MEASURES,
    "FLAGS": FLAGS,
    "ACTIONS": ACTIONS,
    "CHANGES": CHANGES,
    "STATUS_ORDER": STATUS_ORDER,
    "REFERRAL_STATUSES": REFERRAL_STATUSES,
    "OUTCOMES": OUTCOMES,
    "GRADER_REASONS": GRADER_REASONS,
    "RETAKE_LABELS": {"R": "Right eye", "L": "Left eye", "RL": "Both eyes"},
    "MIN_DATE": MIN_DATE,
    "MAX_DATE": MAX_DATE,
}
