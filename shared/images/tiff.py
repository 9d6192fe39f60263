"""The main image of a TIFF file, which may also hold thumbnails and further pages."""

import io
import logging
import math
from itertools import islice
from operator import ne
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import TiffImagePlugin
from tifffile import COMPRESSION, PHOTOMETRIC

from opticdisc.shared.domain.records import ImageWarning
from opticdisc.shared.errors import NotAPhotographError, UnreadableError
from opticdisc.shared.images import containers, devices, formats, jpeg, samples, unsupported_formats

# tifffile logs invalid tags, which can hold patient names.
logging.getLogger("tifffile").disabled = True

_MAX_PAGES = 64
_MAX_HEADER_BYTES = 16 * 2**20
_MAX_SEGMENTS = 50_000
_MIN_PREVIEW_WIDTH_PX = 1000
_SENSOR_MODELS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_DIRECT_MODELS = (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# A page with more than this fraction of the main image's pixels is not a thumbnail.
_MAX_THUMBNAIL_FRACTION = 0.25


class TiffImage:
    """The constructor validates the file and its size limits, and decodes nothing."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        stream = formats.HeaderStream(data, _MAX_HEADER_BYTES)
        with formats.translate_errors("TIFF"):
            self._pages = _list_pages(tifffile.TiffFile(stream))
            if any(page.photometric in _SENSOR_MODELS or page.is_dng for page in self._pages):
                raise NotAPhotographError(unsupported_formats.RAW_REASON)
            # The largest page, or the first in colour among several of that size.
            page = max(self._pages, key=lambda page: (_count_pixels(page), _is_colour(page)))
            self._page, self.pixel_count = page, _count_pixels(page)
            self._check_limits()
            self._check_complete()
            self._orientation = page.tags.valueof("Orientation", 1)
            self._device = [self._pages[0].tags.valueof(name) for name in ("Make", "Model")]
        stream.remove_limits()

    def decode(self, *, transparent_as_black: bool = False) -> NDArray[Any]:
        """Return oriented samples of any dtype, as (rows, columns, 3) or (rows, columns)."""
        page = self._page
        is_jpeg = page.compression == COMPRESSION.JPEG
        if is_jpeg and page.bitspersample == 8:
            self._check_jpeg_segments()
        # The JPEG codec turns YCbCr into RGB.
        is_direct = page.photometric in _DIRECT_MODELS or (
            is_jpeg and page.photometric == PHOTOMETRIC.YCBCR
        )
        is_palette = page.photometric == PHOTOMETRIC.PALETTE
        if page.compression == COMPRESSION.OJPEG or not (is_direct or is_palette):
            return self._decode_with_pillow()
        # Decode into zeros, so that no pixel can come from uninitialised memory.
        stored = page.asarray(out=np.zeros(page.shaped, page.dtype), maxworkers=1)
        planes, _, rows, columns, _ = page.shaped
        stored = stored.reshape(page.shaped)[:, 0]
        image = np.moveaxis(stored[..., 0], 0, 2) if planes > 1 else stored[0]
        if is_palette:
            colours = samples.to_8_bits(np.ascontiguousarray(page.colormap.T[None]))[0]
            image = samples.convert_in_bands(
                lambda band: colours.take(band[..., 0], axis=0), image.reshape(rows, columns, -1)
            )
        elif page.photometric == PHOTOMETRIC.MINISWHITE and image.dtype.kind in "bu":
            np.invert(image, out=image)
        if transparent_as_black and image.shape[2] in (2, 4):
            image[image[..., -1] == 0] = 0
        orientation = samples.ORIENTATIONS.get(self._orientation, samples.DEFAULT_ORIENTATION)
        image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
        return samples.apply_orientation(image, orientation)

    def detect_warnings(self) -> set[ImageWarning]:
        page, image_warnings = self._page, devices.detect_warnings(*self._device)
        if page.photometric == PHOTOMETRIC.PALETTE or np.max(page.bitspersample) < 8:
            image_warnings.add(ImageWarning.FEW_COLOURS)
        if page.imagedepth > 1 or any(map(self._is_distinct_image, self._pages)):
            image_warnings.add(ImageWarning.MULTIPLE_IMAGES)
        return image_warnings

    def _is_distinct_image(self, page: Any) -> bool:
        if page is self._page or page.is_reduced or not _is_colour(page):
            return False
        if _count_pixels(page) <= _MAX_THUMBNAIL_FRACTION * self.pixel_count:
            return False
        segments = map(self._iterate_segments, (self._page, page))
        return page.databytecounts != self._page.databytecounts or any(
            map(ne, *segments, strict=False)
        )

    def _iterate_segments(self, page: Any) -> Any:
        spans = zip(page.dataoffsets, page.databytecounts, strict=False)
        return (self._data[start : start + length] for start, length in spans)

    def _check_limits(self) -> None:
        page = self._page
        bytes_per_pixel = page.samplesperpixel * page.imagedepth * page.dtype.itemsize
        formats.check_size(page.imagewidth, page.imagelength, bytes_per_pixel, len(self._data))
        # Tiles may reach far beyond the image.
        tiled_bytes = math.prod(page.chunks) * math.prod(page.chunked) * page.dtype.itemsize
        if page.is_tiled and tiled_bytes > formats.MAX_UNPACKED_BYTES:
            raise formats.make_unpacked_size_error(formats.MAX_UNPACKED_BYTES)
        if len(page.dataoffsets) > _MAX_SEGMENTS:
            raise UnreadableError(
                f"the TIFF file is over the limit of {_MAX_SEGMENTS} tiles; export it in strips"
            )

    def _check_complete(self) -> None:
        page, data = self._page, self._data
        starts, lengths = page.dataoffsets, page.databytecounts
        if page.is_reduced and page.imagewidth < _MIN_PREVIEW_WIDTH_PX:
            # The file is truncated after its thumbnail.
            raise formats.make_truncated_error()
        if min(len(starts), len(lengths)) < math.prod(page.chunked) or 0 in starts or 0 in lengths:
            raise formats.make_truncated_error()
        start, end = min(starts), max(map(sum, zip(starts, lengths, strict=False)))
        if end > len(data):
            raise formats.make_truncated_error()
        if sum(lengths) > len(data):
            raise formats.make_undecodable_error("TIFF")
        if page.compression != COMPRESSION.NONE:
            # No compression ends in a long run of zeros.
            if data.endswith(bytes(64), start, end):
                raise formats.make_truncated_error()
        elif not page.is_tiled:
            rows = page.imagelength * page.shaped[0]
            pixels = memoryview(data)[start:end]
            containers.check_rows_complete(pixels, rows, (end - start) // rows)

    def _check_jpeg_segments(self) -> None:
        """tifffile's codec ignores corruption."""
        tables = (self._page.jpegtables or b"\xff\xd8\xff\xd9")[:-2]
        for segment in self._iterate_segments(self._page):
            jpeg.check_integrity(tables + segment[2:], max_pixels=math.prod(self._page.chunks))

    def _decode_with_pillow(self) -> NDArray[Any]:
        """Pillow supports CMYK, Lab and subsampled YCbCr, and applies the orientation itself."""
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(self._data))
        (index,) = self._page.treeindex
        image.seek(index)
        if image.width * image.height != self.pixel_count:
            raise formats.make_undecodable_error("TIFF")
        return np.asarray(image.convert("RGB"))


def _list_pages(file: tifffile.TiffFile) -> list[Any]:
    """Return the pages and their SubIFDs, where some cameras put the full image."""
    pages: list[Any] = list(islice(file.pages, _MAX_PAGES))
    children = (child for page in pages if page.subifds for child in page.pages)
    return [page for page in (*pages, *islice(children, _MAX_PAGES)) if not page.is_mask]


def _count_pixels(page: Any) -> int:
    return page.imagewidth * page.imagelength


def _is_colour(page: Any) -> bool:
    return page.samplesperpixel >= 3 or page.photometric == PHOTOMETRIC.PALETTE
