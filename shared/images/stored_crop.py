"""Decoding the methods' input crop from its stored JPEG."""

from functools import lru_cache

import simplejpeg

from opticdisc.shared.broker.steps import MAX_BATCH_SIZE
from opticdisc.shared.domain.records import CROP_SIZE_PX, Rgb


# `prepare` and the four methods process a batch in turn. A decode takes 0.43 ms, so the cache saves
# 1.7 ms for each photograph: 4% of `run`.
@lru_cache(maxsize=MAX_BATCH_SIZE)
def decode_crop(data: bytes) -> Rgb:
    """Decode a JPEG whose side is CROP_SIZE_PX or twice that."""
    rgb = simplejpeg.decode_jpeg(data, min_width=CROP_SIZE_PX, min_height=CROP_SIZE_PX)
    rgb.flags.writeable = False
    return rgb
