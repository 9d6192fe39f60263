"""Validation and normalisation of the Python API's arguments."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images.formats import MAX_FILE_BYTES, TOO_LARGE_MESSAGE
from opticdisc.shared.metadata import parse_eye
from opticdisc.shared.paths import is_directory

# A path, a file's bytes, or pixels.
type ImageSource = str | os.PathLike[str] | bytes | NDArray[Any]
type ImageContent = bytes | NDArray[Any]


def normalise_image_source(image: Any) -> Path | ImageContent:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    has_pixels = hasattr(image, "__array__") or hasattr(image, "__array_interface__")
    if has_pixels and (array := np.asarray(image)).dtype.kind in "buif":
        return array
    raise TypeError(
        f"A picture is a path, a file's bytes or an array of numbers, not {type(image).__name__}."
        " For several photographs, use opticdisc.analyse_many."
    )


def read_content(image: ImageSource) -> ImageContent:
    if not isinstance(source := normalise_image_source(image), Path):
        return source
    if is_directory(source):
        raise IsADirectoryError("This is a folder. For a folder, use opticdisc.analyse_many.")
    if source.stat().st_size > MAX_FILE_BYTES:
        raise UnreadableError(TOO_LARGE_MESSAGE)
    return source.read_bytes()


def is_missing(value: Any) -> bool:
    """Whether it is None, or the NaN that pandas puts in an empty cell."""
    return value is None or (isinstance(value, float) and bool(np.isnan(value)))


def parse_eye_argument(text: object) -> str:
    """Return "L", "R" or, for an eye that is not known, ""."""
    try:
        return "" if is_missing(text) else parse_eye(str(text))
    except ValueError:
        raise ValueError(f"eye is {text!r}; write L, R, left, right, OS, OD or None.") from None
