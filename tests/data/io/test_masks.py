import cv2
import numpy as np
import pytest
from PIL import Image

from tests.data.making import blot, encode
from towers.data.io.masks import decode_class_mask, decode_defect_mask
from towers.errors import UserError

MASK = blot()
ZERO = np.zeros_like(MASK)


def with_palette(indices, colours, format="PNG", **options):
    image = Image.fromarray(indices)
    image.putpalette([value for colour in colours for value in colour])
    return encode(image, format, **options)


def soft(mask):
    return np.where(mask, 255, cv2.dilate(mask, np.ones((3, 3))) * 90).astype(np.uint8)


DEFECT_FORMS = {
    "0/1": lambda m: encode(m),
    "0/255": lambda m: encode(m * 255),
    "1-bit": lambda m: encode(m > 0),
    "16-bit": lambda m: encode(m * np.uint16(65535)),
    "jpeg": lambda m: encode(m * 255, "JPEG"),
    "soft": lambda m: encode(soft(m)),
    "red": lambda m: encode(np.dstack([m * 128, ZERO, ZERO])),
    "blue 1": lambda m: encode(np.dstack([ZERO, ZERO, m])),
    "opaque alpha": lambda m: encode(np.dstack([m * 255] * 3 + [ZERO + 255])),
    "alpha only": lambda m: encode(np.dstack([ZERO] * 3 + [m * 255])),
    "white on clear white": lambda m: encode(np.dstack([ZERO + 255] * 3 + [m * 255])),
    "palette": lambda m: with_palette(m, [(0, 0, 0), (128, 0, 0)]),
    "palette bmp": lambda m: with_palette(m, [(0, 0, 0), (255, 0, 0)], "BMP"),
    "palette, black last": lambda m: with_palette(1 - m, [(255, 255, 255), (0, 0, 0)]),
    "palette, no black": lambda m: with_palette(m, [(68, 1, 84), (253, 231, 36)]),
    "palette, white first": lambda m: with_palette(m, [(255, 255, 255), (255, 0, 0)]),
    "palette, all black": lambda m: with_palette(m, [(0, 0, 0), (0, 0, 0)]),
    "palette, clear": lambda m: with_palette(m, [(9, 9, 9), (0, 255, 0)], transparency=0),
}


@pytest.mark.parametrize("form", DEFECT_FORMS)
@pytest.mark.parametrize("mask", [MASK, ZERO], ids=["defect", "good"])
def test_every_form_gives_the_same_defects(form, mask):
    np.testing.assert_array_equal(decode_defect_mask(DEFECT_FORMS[form](mask)), mask, strict=True)


@pytest.mark.parametrize("values", [(1, 5), (60, 255)])
def test_a_faint_defect_survives_beside_a_bright_one(values):
    mask = blot(values[1])
    mask[9:, :2] = values[0]
    np.testing.assert_array_equal(decode_defect_mask(encode(mask)), mask > 0)


CLASSES = blot(2) + np.eye(12, 10, dtype=np.uint8)
COLOURS = [(0, 0, 0), (200, 0, 0), (0, 200, 0), (0, 0, 200)]


@pytest.mark.parametrize(
    "data",
    [
        encode(CLASSES),
        encode(CLASSES.astype(np.uint16)),
        encode(np.dstack([CLASSES] * 3)),
        with_palette(CLASSES, COLOURS[::-1]),
        encode(np.array(COLOURS, np.uint8)[CLASSES]),
    ],
    ids=["grey", "16-bit", "equal channels", "palette", "colours"],
)
def test_class_indices_are_kept(data):
    np.testing.assert_array_equal(decode_class_mask(data, COLOURS), CLASSES, strict=True)


def test_colours_without_a_class_are_never_guessed():
    with pytest.raises(UserError, match=r"\(0, 0, 200\) belongs to no class"):
        decode_class_mask(encode(np.array(COLOURS, np.uint8)[CLASSES]), COLOURS[:3])


def test_an_index_past_a_byte_does_not_wrap():
    with pytest.raises(UserError, match="value 300"):
        decode_class_mask(encode(MASK * np.uint16(300)))
