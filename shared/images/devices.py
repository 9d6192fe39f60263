"""Recognising wide-field and scanning laser devices by their names in a header."""

import re

from opticdisc.shared.domain.records import ImageWarning

_WIDE_FIELD_OR_LASER = re.compile(
    r"\b(optos|optomap|clarus|retcam|mirante|spectralis|scanning laser)", re.IGNORECASE
)


def detect_warnings(*names: object) -> set[ImageWarning]:
    """`names` are the manufacturer, the model and the device type, where a header has them."""
    has_match = any(_WIDE_FIELD_OR_LASER.search(str(name)[:256]) for name in names)
    return {ImageWarning.WIDE_FIELD} if has_match else set()
