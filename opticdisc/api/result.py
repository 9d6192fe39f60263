"""What `analyse` returns."""

from base64 import b64encode
from collections.abc import Mapping
from html import escape
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.orchestrator.export import results_csv
from opticdisc.shared.domain import geometry, measures
from opticdisc.shared.domain.nerve_head import NerveHead
from opticdisc.shared.domain.records import Contour, PreparedImage, Rgb, Segmentation
from opticdisc.shared.images.cup_masks import CUP, RIM
from opticdisc.shared.results import PhotographResult

_FILE_COLUMNS = ("file", "duplicate_of", "folder", "mask", "overlay")
_REPR_COLUMNS = ("file", "status", "reason", "cdr", "cdr_low", "cdr_high", "method")
_HTML_COLUMNS = (*_REPR_COLUMNS, "note", "eye", "eye_seen", "quality", "doubt", "rim_to_disc_min")


# It is a dict because pandas sorts the columns of any other mapping by name.
class Result(dict[str, Any]):
    """The columns of results.csv, as attributes or as a mapping, and the contours.

    A number that does not exist is None. Contours are (N, 2) arrays of x and y in the
    photograph's own pixels.
    """

    def __init__(
        self,
        result: PhotographResult,
        candidates: Mapping[str, Segmentation | None] | None = None,
        prepared: PreparedImage | None = None,
        path_columns: Mapping[str, str] | None = None,
    ) -> None:
        row = results_csv.to_result_row(result)
        super().__init__(path_columns or {})
        self.update((name, value) for name, value in row.items() if name not in _FILE_COLUMNS)
        self.disc: Contour | None = result.disc
        self.cup: Contour | None = result.cup_in_disc
        # Each method's segmentation, or None if it has none.
        self.candidates = dict(candidates or {})
        self._result = result
        # A cohort's results are often held all at once, so each keeps just one small JPEG.
        self._jpeg = prepared and (prepared.detail_jpeg or prepared.preview_jpeg)
        self._transform = prepared.crop.transform if prepared and prepared.crop else None

    def mask(self) -> NDArray[np.uint8] | None:
        """Return an array of the photograph's size: 0 background, 128 rim, 255 cup."""
        if self.disc is None:
            return None
        shape = (self.height_px, self.width_px)
        mask = geometry.fill_contour(self.disc, shape) * np.uint8(RIM)
        if self.cup is not None:
            mask[geometry.fill_contour(self.cup, shape) & (mask > 0)] = CUP
        return mask

    def overlay(self) -> Rgb | None:
        """Return the overlay that `run` writes, as RGB; None if the file could not be read."""
        jpeg = self._render_overlay_jpeg()
        return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB) if jpeg else None

    def rim_profile(self) -> dict[int, float] | None:
        """Return the rim-to-disc ratio every 2 degrees, from temporal (0) through superior (90).

        None unless the whole disc is in view, with a cup, and its temporal side is known.
        """
        if self.disc is None:
            return None
        return measures.compute_rim_profile(NerveHead(self.disc, self.cup), self._result.context)

    def _render_overlay_jpeg(self) -> bytes | None:
        # Imported here because they load the store's libraries, which most callers never need.
        from opticdisc.orchestrator.export.rendering import render_overlay_jpeg
        from opticdisc.shared.store.preparations import Previews

        if not self._jpeg:
            return None
        previews = Previews(
            locator_version="", preview_jpeg=self._jpeg, detail_jpeg=None, transform=self._transform
        )
        return render_overlay_jpeg(previews, self._result)

    def _select_nonempty(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self[name] for name in names if self.get(name) not in (None, "")}

    def _repr_html_(self) -> str:
        """Return the rich representation that Jupyter displays."""
        rows = "".join(
            f"<tr><th>{name}</th><td>{escape(str(value))}</td></tr>"
            for name, value in self._select_nonempty(_HTML_COLUMNS).items()
        )
        image_tag = ""
        if jpeg := self._render_overlay_jpeg():
            image_tag = (
                f'<img alt="overlay" src="data:image/jpeg;base64,{b64encode(jpeg).decode()}">'
            )
        style = "display: flex; gap: 1em; align-items: start"
        return f'<div style="{style}">{image_tag}<table>{rows}</table></div>'

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"a result has no {name!r}; see its keys()")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]

    def __repr__(self) -> str:
        parts = (
            f"{name}={value!r}" for name, value in self._select_nonempty(_REPR_COLUMNS).items()
        )
        return f"Result({', '.join(parts)})"
