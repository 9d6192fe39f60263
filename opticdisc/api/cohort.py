"""Listing the photographs that `analyse_many` is given, each with its name, eye and cup."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from opticdisc.api.arguments import (
    ImageContent,
    is_missing,
    normalise_image_source,
    parse_eye_argument,
)
from opticdisc.orchestrator.intake import walker

_EXHAUSTED = object()


@dataclass(frozen=True, kw_only=True)
class CohortEntry:
    photograph: Path | ImageContent
    # The columns `file` and `folder`.
    path_columns: dict[str, str]
    # Set if `stat` or listing already shows that it cannot be read.
    read_error: str = ""
    eye: str = ""
    cup: Path | ImageContent | None = None


def list_cohort_entries(photographs: Any, eye: Any, cup: Any) -> Iterable[CohortEntry]:
    """Return a list if the count is known, and otherwise read `photographs` lazily."""
    if isinstance(photographs, str | os.PathLike):
        # A single invalid path is the caller's error, not one failed file among many.
        os.lstat(photographs)
    sources = [photographs] if _is_single_value(photographs, max_dimensions=3) else photographs
    if not isinstance(sources, Iterable) or isinstance(sources, Mapping):
        raise TypeError(f"Give a folder, or several paths or arrays, not {type(sources).__name__}.")
    expanded = chain.from_iterable(map(_expand_source, sources))
    entries = _apply_options(expanded, _broadcast_option(eye), _broadcast_option(cup))
    return list(entries) if isinstance(sources, Sized) else entries


def _is_single_value(value: Any, max_dimensions: int) -> bool:
    """Whether it is a single image or string, and not a collection."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "buif" and 2 <= value.ndim <= max_dimensions
    is_text = isinstance(value, str | os.PathLike | bytes | bytearray | memoryview)
    return is_text or hasattr(value, "__array_interface__")


def _broadcast_option(option: Any) -> Iterator[Any]:
    if isinstance(option, Mapping):
        raise TypeError("Give `eye` and `cup` once for all, or as a list in the same order.")
    is_single = option is None or _is_single_value(option, max_dimensions=2)
    return repeat(option) if is_single else iter(option)


def _expand_source(source: Any) -> Iterator[CohortEntry]:
    photograph = normalise_image_source(source)
    if not isinstance(photograph, Path):
        yield CohortEntry(photograph=photograph, path_columns={"file": "", "folder": ""})
        return
    root = photograph.absolute()
    for entry in walker.walk_files([root]):
        if entry.root_directory == str(root):
            names = {"file": entry.path, "folder": os.fspath(source)}
        else:
            names = {"file": os.fspath(source), "folder": ""}
        yield CohortEntry(
            photograph=Path(entry.full_path), path_columns=names, read_error=entry.read_error
        )


def _apply_options(
    entries: Iterator[CohortEntry], eyes: Iterator[Any], cups: Iterator[Any]
) -> Iterator[CohortEntry]:
    for entry in entries:
        eye, cup = next(eyes, _EXHAUSTED), next(cups, _EXHAUSTED)
        if eye is _EXHAUSTED or cup is _EXHAUSTED:
            raise ValueError("`eye` or `cup` has fewer entries than there are photographs.")
        mask = None if is_missing(cup) else normalise_image_source(cup)
        mask = mask.absolute() if isinstance(mask, Path) else mask
        yield replace(entry, eye=parse_eye_argument(eye), cup=mask)
    for values in (eyes, cups):
        if not isinstance(values, repeat) and next(values, _EXHAUSTED) is not _EXHAUSTED:
            raise ValueError("`eye` or `cup` has more entries than there are photographs.")
