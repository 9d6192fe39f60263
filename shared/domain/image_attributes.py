"""A photograph's attributes, from the stored features of `prepare` and `net`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

# Each network gives the macula's direction as a number from -1 (left) to 1 (right). In a
# disc-centred field they can be weak or contradict each other, so each must reach this alone.
_MIN_DIRECTION_MAGNITUDE = 0.3

# In an image that is neither rotated nor mirrored.
MACULA_SIDE_BY_LATERALITY = {"L": 1, "R": -1}

type Features = Mapping[str, float | None]


@dataclass(frozen=True, kw_only=True)
class ImageAttributes:
    # From 0 to 1, of the disc region.
    quality: float | None = None
    # 1 if the macula is to the right of the disc, -1 if to the left, 0 if uncertain.
    macula_side: int = 0
    fovea_xy_px: tuple[float, float] | None = None
    # 1 or -1 if the field's edge cuts off the disc's right or left side.
    cut_side: int = 0

    @property
    def eye_seen(self) -> str:
        """The laterality, if the image is neither rotated nor mirrored."""
        return {1: "L", -1: "R"}.get(self.macula_side, "")

    @classmethod
    def from_features(
        cls, prepare_features: Features | None, network_features: Features | None
    ) -> ImageAttributes:
        if prepare_features is None:
            return cls()
        locator, network = _drop_missing(prepare_features), _drop_missing(network_features or {})
        directions = [x["macula_x"] for x in (locator, network) if "macula_x" in x]
        sides = {
            int(math.copysign(1, x)) * (abs(x) >= _MIN_DIRECTION_MAGNITUDE) for x in directions
        }
        is_certain = len(sides) == 1 and "turned" not in locator
        return cls(
            quality=network.get("quality", locator.get("quality")),
            macula_side=sides.pop() if is_certain else 0,
            fovea_xy_px=(locator["fovea_x_px"], locator["fovea_y_px"])
            if "fovea_x_px" in locator
            else None,
            cut_side=int(locator.get("cut_side", 0)),
        )


UNKNOWN_ATTRIBUTES = ImageAttributes()


def _drop_missing(features: Features) -> dict[str, float]:
    return {name: x for name, x in features.items() if x is not None and not math.isnan(x)}
