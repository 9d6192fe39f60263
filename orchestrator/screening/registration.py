"""Registration of two disc images by their vessels: SIFT (Lowe, 2004) and RANSAC."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.results import EyeMeasurement
from opticdisc.shared.store import preparations
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.preparations import Registration

# Points and matrices are in a square of this side, with the origin at the image's corner.
SIDE_PX = 384
# Vessels are wide, and SIFT upsamples its input by 2. At twice this size it registers no more
# pairs, and costs nearly three times as much.
_WORKING_PX = 96
_MAX_KEYPOINTS = 300
_MAX_DISTANCE_RATIO = 0.85
_TOLERANCE_PX = 6.0
_MIN_INLIERS = 8
# With fewer keypoints, a failed registration is no evidence of a different eye.
_MIN_KEYPOINTS = 40
# Both images are centred on the disc and scaled by it, so a true transform is small.
_MAX_SCALE, _MAX_SHIFT_PX = 1.5, 64
_KEYPOINT_CACHE_SIZE = 128


class Keypoints(NamedTuple):
    points_xy_px: NDArray[np.float32]
    descriptors: NDArray[np.float32]


class Match(NamedTuple):
    # None if either image has too few keypoints.
    is_same_eye: bool | None
    # As SVG's matrix(a b c d e f), from the moving image to the fixed image.
    matrix: list[float] | None = None


def detect_keypoints(jpeg: bytes) -> Keypoints:
    bgr: Any = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    green = cv2.resize(bgr[..., 1], (_WORKING_PX,) * 2, interpolation=cv2.INTER_AREA)
    # Local normalisation removes the illumination, and the pallor that changes with the cup.
    log_green = np.log(green.astype(np.float32) + 10)
    band_pass = cv2.GaussianBlur(log_green, (0, 0), 0.5) - cv2.GaussianBlur(log_green, (0, 0), 3)
    local_std = np.sqrt(cv2.GaussianBlur(band_pass * band_pass, (0, 0), 6)) + 0.01
    normalised = np.clip(128 + 45 * band_pass / local_std, 0, 255).astype(np.uint8)
    sift = cv2.SIFT.create(_MAX_KEYPOINTS, contrastThreshold=0.02, edgeThreshold=20, sigma=1.6)
    keypoints, descriptors = sift.detectAndCompute(normalised, None)
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
    # A pixel's centre is 0.5 from its corner, but SIFT's upsampling adds 0.25 to every point.
    return Keypoints((points + 0.25) * (SIDE_PX / _WORKING_PX), np.asarray(descriptors))


def match_keypoints(fixed: Keypoints, moving: Keypoints) -> Match:
    if min(len(fixed.points_xy_px), len(moving.points_xy_px)) < _MIN_KEYPOINTS:
        return Match(None)
    neighbours = cv2.BFMatcher(cv2.NORM_L2SQR).knnMatch(moving.descriptors, fixed.descriptors, k=2)
    # Lowe's ratio test, on squared distances.
    pairs = [a for a, b in neighbours if a.distance < _MAX_DISTANCE_RATIO**2 * b.distance]
    if len(pairs) < _MIN_INLIERS:
        return Match(False)
    source = moving.points_xy_px[[pair.queryIdx for pair in pairs]]
    target = fixed.points_xy_px[[pair.trainIdx for pair in pairs]]
    matrix, is_inlier = cv2.estimateAffinePartial2D(
        source, target, ransacReprojThreshold=_TOLERANCE_PX
    )
    if matrix is None:
        return Match(False)
    # SIFT returns a keypoint once for each orientation, so count distinct locations.
    locations = np.unique(np.rint(target[is_inlier.ravel() > 0] / _TOLERANCE_PX), axis=0)
    centre = np.full(2, SIDE_PX / 2)
    is_plausible = (
        1 / _MAX_SCALE < math.hypot(*matrix[:, 0]) < _MAX_SCALE
        and math.dist(matrix @ [*centre, 1], centre) < _MAX_SHIFT_PX
    )
    if len(locations) < _MIN_INLIERS or not is_plausible:
        return Match(False)
    return Match(True, matrix.T.ravel().round(4).tolist())


class ImageRegistrar:
    """Registers pairs in `histories` on demand, cached in the store. Threads may share one."""

    def __init__(self, store: Store, histories: Sequence[Sequence[EyeMeasurement]]) -> None:
        self._store = store
        self._ids = [
            x.photograph_id
            for history in histories
            if _has_repeat(history)
            for x in history
            if x.photograph_id
        ]
        with store.read() as connection:
            stored = preparations.list_registrations(connection, self._ids)
        self._cache = {(x.photograph_id, x.other_id): x for x in stored}
        self._unsaved: list[Registration] = []
        self._get_keypoints = lru_cache(_KEYPOINT_CACHE_SIZE)(self._load_keypoints)

    def register_pair(self, measurement: EyeMeasurement, other: EyeMeasurement) -> Registration:
        ids = (measurement.photograph_id or 0, other.photograph_id or 0)
        scales = (measurement.crop_scale or 0.0, other.crop_scale or 0.0)
        cached = self._cache.get(ids)
        if cached and (cached.crop_scale, cached.other_crop_scale) == scales:
            return cached
        registration = Registration(*ids, *scales, is_same_eye=None, matrix=None)
        if self._ids_without_image.isdisjoint(ids):
            fixed, moving = map(self._get_keypoints, ids)
            if fixed and moving:
                match = match_keypoints(fixed, moving)
                registration = Registration(*ids, *scales, match.is_same_eye, match.matrix)
        self._cache[ids] = registration
        self._unsaved.append(registration)
        return registration

    def is_same_eye(self, measurement: EyeMeasurement, other: EyeMeasurement) -> bool | None:
        return self.register_pair(measurement, other).is_same_eye

    def save(self) -> None:
        preparations.save_registrations(self._store, self._unsaved)
        self._unsaved = []

    @cached_property
    def _ids_without_image(self) -> set[int]:
        return preparations.get_ids_without_detail(self._store, self._ids)

    def _load_keypoints(self, photograph_id: int) -> Keypoints | None:
        jpeg = preparations.get_detail_jpeg(self._store, photograph_id)
        return detect_keypoints(jpeg) if jpeg else None


def _has_repeat(history: Sequence[EyeMeasurement]) -> bool:
    return len({measurement.eye for measurement in history}) < len(history)
