import struct

import cv2
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.data.making import decode_image
from tests.serving_kit import encoded, picture
from towers.data.geometry import pixel_ops
from towers.data.geometry.fitting import Stretch
from towers.data.geometry.resizing import resize_image, with_channels
from towers.data.io.pixels import PixelScale
from towers.exporting.decoding import decode_picture

SIZE = (41, 29)
COLOUR, GREY = (*SIZE, 3), (*SIZE, 1)


def placed(file, shape):
    pictures = pixel_ops.with_channels(decode_picture(file, PixelScale())[None], shape[2])
    return Stretch(shape[:2], shape[:2]).place(pictures)[0]


@pytest.fixture(scope="module")
def prepare():
    with tf.Graph().as_default():
        file = tf.compat.v1.placeholder(tf.string, [])
        images = {shape: placed(file, shape) for shape in (COLOUR, GREY)}
    session = tf.compat.v1.Session(graph=file.graph)
    yield lambda shape, *given: np.stack(
        [session.run(images[shape], {file: each}) for each in given]
    )
    session.close()


def as_in_training(file, shape):
    return resize_image(with_channels(decode_image(file), shape[2]), shape[:2])


def sixteen_bits(channels):
    pixels = np.random.default_rng(0).integers(0, 2**16, (*SIZE, channels), np.uint16)
    return cv2.imencode(".png", pixels)[1].tobytes()


def with_alpha(mode):
    image = picture().convert(mode)
    image.putalpha(picture(1).convert("L"))
    return image


def top_down_bmp():
    file = bytearray(encoded(picture(), "BMP"))
    file[22:26] = struct.pack("<i", -SIZE[0])
    return bytes(file)


def four_bit_bmp():
    rng = np.random.default_rng(0)
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 118 + 16 * 41, 118, 40, 29, 41, 1, 4)
    return header + rng.bytes(64 + 16 * 41)


FILES = {
    "jpeg": encoded(picture(), "JPEG"),
    "jpeg progressive": encoded(picture(), "JPEG", progressive=True, subsampling=0),
    "jpeg grey": encoded(picture().convert("L"), "JPEG"),
    "png": encoded(picture()),
    "png grey": encoded(picture().convert("L")),
    "png 1 bit": encoded(picture().convert("1")),
    "png palette": encoded(picture().quantize(13), transparency=2),
    "png alpha": encoded(with_alpha("RGB")),
    "png grey alpha": encoded(with_alpha("L")),
    "png 16 bits grey": sixteen_bits(1),
    "png 16 bits": sixteen_bits(3),
    "bmp": encoded(picture(), "BMP"),
    "bmp grey": encoded(picture().convert("L"), "BMP"),
    "bmp 1 bit": encoded(picture().convert("1"), "BMP"),
    "bmp 4 bits": four_bit_bmp(),
    "bmp palette": encoded(picture().quantize(13), "BMP"),
    "bmp alpha": encoded(with_alpha("RGB"), "BMP"),
    "bmp bit fields": cv2.imencode(".bmp", np.array(with_alpha("RGB")))[1].tobytes(),
    "bmp top down": top_down_bmp(),
}


@pytest.mark.parametrize("shape", [COLOUR, GREY])
@pytest.mark.parametrize("name", FILES)
def test_pixels_are_exactly_those_of_training(prepare, name, shape):
    np.testing.assert_array_equal(
        prepare(shape, FILES[name])[0], as_in_training(FILES[name], shape)
    )


def test_cmyk_is_within_a_level(prepare):
    image = picture().convert("CMYK")
    file = encoded(Image.merge("CMYK", [*image.split()[:3], picture(1).convert("L")]), "JPEG")
    assert np.abs(prepare(COLOUR, file)[0].astype(int) - as_in_training(file, COLOUR)).max() <= 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("endian", "<>")
def test_exif_turns_the_image_as_in_training(prepare, kind, endian):
    results = set()
    for code in range(10):  # 0 and 9 mean nothing.
        exif = Image.Exif()
        exif.endian, exif[0x010F], exif[0x0112] = endian, "a maker", code
        file = encoded(picture(size=SIZE[::-1] if 4 < code < 9 else SIZE), kind, exif=exif)
        found = prepare(COLOUR, file)[0]
        np.testing.assert_array_equal(found, as_in_training(file, COLOUR))
        results.add(found.tobytes())
    assert len(results) == 8


def test_exif_is_found_behind_fill_bytes(prepare):
    exif = Image.Exif()
    exif[0x0112] = 3
    file = encoded(picture(size=SIZE), "JPEG", exif=exif)
    filled = file.replace(b"\xff\xe1", b"\xff\xff\xff\xe1", 1)
    np.testing.assert_array_equal(prepare(COLOUR, filled)[0], as_in_training(file, COLOUR))


def test_broken_exif_is_passed_over(prepare):
    file = encoded(picture(), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")
    np.testing.assert_array_equal(prepare(COLOUR, file), prepare(COLOUR, FILES["jpeg"]))


def test_any_sizes_differ_only_where_rounding_is_a_tie(prepare):
    sizes = [(1, 1), (7, 9), (20, 100), (100, 20), (82, 58), (123, 58), (615, 1000), (1263, 500)]
    files = [encoded(picture(size=size), "BMP") for size in sizes]
    for shape in (COLOUR, GREY):
        expected = np.stack([as_in_training(file, shape) for file in files])
        gaps = np.abs(prepare(shape, *files).astype(int) - expected)
        assert gaps.max() <= 1
        assert gaps.mean() < 0.002


@pytest.mark.parametrize("shape", [(120, 160, 1), (144, 192, 1), (72, 160, 1)])
def test_enlarging_rounds_its_many_ties_as_training_does(shape):
    file = encoded(picture(size=(96, 128)).convert("L"), "BMP")
    np.testing.assert_array_equal(placed(tf.constant(file), shape), as_in_training(file, shape))


def test_a_large_input_is_resized_as_exactly_as_a_small_one():
    file, shape = encoded(picture(size=(1263, 500)).convert("L"), "BMP"), (640, 256, 1)
    found = placed(tf.constant(file), shape)
    assert np.count_nonzero(found != as_in_training(file, shape)) < 10


@pytest.mark.parametrize(
    "file",
    [
        b"",
        encoded(picture(), "GIF"),
        *(FILES[name][:-200] for name in ("jpeg", "png", "bmp", "bmp palette")),
        FILES["bmp palette"][:30] + b"\x01" + FILES["bmp palette"][31:],  # Run-length encoded.
        b"BM",
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_refused(prepare, file):
    with pytest.raises(tf.errors.InvalidArgumentError):
        prepare(COLOUR, file)
