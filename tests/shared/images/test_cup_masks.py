import cv2
import numpy as np
import pytest

from opticdisc.shared.domain import geometry
from opticdisc.shared.images.cup_masks import CupError, check_cup, read_cup
from tests.helpers.photographs import encode_image

SHAPE = (300, 400)
DISC = geometry.make_ellipse((200, 150), (60, 60))
IN_DISC = geometry.fill_contour(DISC, SHAPE)


def draw_circle(x_px, radius_px):
    return geometry.fill_contour(
        geometry.make_ellipse((x_px, 150.5), (radius_px, radius_px)), SHAPE
    )


IN_CUP = draw_circle(200, 30)
THREE_LEVELS = np.where(IN_CUP, 255, IN_DISC * 128).astype(np.uint8)


RED, GREEN = (255, 0, 0), (0, 255, 0)


def draw_colour_mask(rim, cup, background=(0, 0, 0), in_cup=IN_CUP):
    return np.array([background, rim, cup], np.uint8)[np.where(in_cup, 2, IN_DISC)]


def encode_png(mask, dtype=np.uint8):
    return cv2.imencode(".png", np.asarray(mask).astype(dtype))[1].tobytes()


@pytest.mark.parametrize(
    "data",
    [
        encode_png(IN_CUP * 255),
        encode_png(IN_CUP),
        encode_png(IN_CUP, np.uint16),
        encode_png(IN_CUP * 65535, np.uint16),
        encode_png(IN_CUP[:, :, None] * [0, 0, 200]),
        encode_png(np.dstack([np.full((*SHAPE, 3), 255), IN_CUP * 255])),
        encode_png(THREE_LEVELS),
        encode_png(cv2.blur(IN_CUP * np.uint8(255), (3, 3))),
        encode_png(cv2.blur(THREE_LEVELS, (3, 3))),
        encode_image(IN_CUP, "PNG"),
        encode_image(IN_CUP * np.uint8(255), "JPEG"),
        encode_image(THREE_LEVELS, "JPEG"),
        encode_image(THREE_LEVELS, "TIFF"),
        encode_image(THREE_LEVELS, "GIF"),
        encode_image(np.dstack([np.full((*SHAPE, 3), 255), IN_CUP * 255]).astype(np.uint8), "TIFF"),
        encode_image(draw_colour_mask(RED, GREEN), "PNG"),
        encode_image(draw_colour_mask(GREEN, RED), "BMP"),
        encode_image(draw_colour_mask(RED, (255, 255, 0)), "TIFF"),
        encode_image(draw_colour_mask((128, 0, 0), (0, 128, 0)), "GIF"),
        encode_image(draw_colour_mask((33, 145, 140), (253, 231, 37), (68, 1, 84)), "PNG"),
        encode_image(draw_colour_mask(RED, (0, 0, 255), (255, 255, 255)), "PNG"),
    ],
    ids=range(21),
)
def test_every_common_mask_encoding_gives_the_same_cup(data):
    cup = read_cup(data)

    check_cup(cup, 400, 300, DISC)
    assert geometry.get_height_px(cup.contour) == pytest.approx(60, abs=0.01)
    assert geometry.get_centre_xy_px(cup.contour) == pytest.approx((200, 150.5), abs=0.2)


@pytest.mark.parametrize("cup_colour", [GREEN, (255, 255, 0), (0, 0, 255)])
@pytest.mark.parametrize(("x_px", "radius_px"), [(200, 12), (200, 30), (210, 50)])
def test_a_coloured_cup_of_any_size_survives_smoothing_and_jpeg(cup_colour, x_px, radius_px):
    mask = cv2.blur(draw_colour_mask(RED, cup_colour, in_cup=draw_circle(x_px, radius_px)), (3, 3))

    cup = read_cup(encode_image(mask, "JPEG"))

    assert geometry.get_height_px(cup.contour) == pytest.approx(2 * radius_px, abs=2.1)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (
            encode_png(draw_colour_mask(RED, GREEN, in_cup=draw_circle(80, 25))),
            "neither of its two colours",
        ),
        (
            encode_png(draw_colour_mask(RED, GREEN, in_cup=IN_CUP & ~draw_circle(200, 28))),
            "a second colour",
        ),
        (
            encode_png(draw_colour_mask(RED, GREEN) + draw_circle(200, 9)[..., None] * [0, 0, 255]),
            "more than two",
        ),
        (encode_png(~IN_CUP * 255), "touches the frame"),
        (encode_png(255 - THREE_LEVELS), "touches the frame"),
        (encode_png(IN_DISC * 128), "only 0 and 128"),
        (encode_png(IN_DISC * 1 + IN_CUP), "several labels"),
        (encode_png(np.zeros(SHAPE)), "empty"),
        (encode_png((IN_DISC & ~IN_CUP) * 255), "a ring"),
        (encode_png((IN_CUP | draw_circle(80, 25)) * 255), "several pieces"),
        (encode_png(draw_circle(270, 30) * 255), "mostly outside the disc"),
        (encode_png(draw_circle(200, 62) * 255), "as tall as the whole disc"),
        (encode_png(IN_CUP[:, :350] * 255), "350 x 300 pixels and the photograph 400 x 300"),
        (encode_png(IN_CUP * 255)[:200], "cannot be read.*truncated"),
        (b"no picture", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_cup_mask_is_rejected_with_the_reason(data, reason):
    with pytest.raises(CupError, match=reason):
        check_cup(read_cup(data), 400, 300, DISC)
