import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.data.making import decode_image, encode, picture, pixels
from towers.data.io.images import check_image, encode_png
from towers.errors import UserError

RGB = pixels(0)
GREY = RGB[..., :1]
PLAIN = np.full((16, 16, 3), (200, 100, 30), np.uint8)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        *[(encode(RGB, format), RGB) for format in ("PNG", "BMP", "TIFF", "PPM")],
        *[(encode(GREY[..., 0], format), GREY) for format in ("PNG", "BMP", "TIFF")],
        *[(encode(GREY[..., 0] * np.uint16(257), format), GREY) for format in ("PNG", "TIFF")],
        *[
            (cv2.imencode(s, RGB[..., ::-1] * np.uint16(257))[1].tobytes(), RGB)
            for s in (".png", ".tif")
        ],
        (encode(RGB, "WEBP", lossless=True), RGB),
        (encode(np.dstack([RGB, GREY])), RGB),
        (encode(np.dstack([GREY, RGB[..., 1]])), GREY),
        (encode(Image.fromarray(RGB).quantize()), RGB),
        (encode(GREY[..., 0] / np.float32(255), "TIFF"), GREY),
        (encode(GREY[..., 0] > 99), (GREY > 99) * np.uint8(255)),
        (encode_png(RGB), RGB),
        (encode_png(GREY), GREY),
    ],
    ids=lambda value: "",
)
def test_lossless_forms_decode_exactly(data, expected):
    np.testing.assert_array_equal(decode_image(data), expected, strict=True)
    assert (*check_image(data).shape, check_image(data).channels) == expected.shape


@pytest.mark.parametrize(
    "data",
    [
        encode(PLAIN, "JPEG"),
        encode(PLAIN, "JPEG", progressive=True),
        encode(PLAIN, "JPEG") + b"a camera's trailer",
        encode(PLAIN, "JPEG", exif=b"Exif\0\0broken"),
        encode(Image.fromarray(PLAIN).convert("CMYK"), "JPEG"),
        encode(Image.fromarray(PLAIN).convert("CMYK"), "TIFF"),
    ],
    ids=lambda value: "",
)
def test_lossy_forms_keep_their_colour(data):
    check_image(data)
    np.testing.assert_allclose(decode_image(data), PLAIN.astype(int), atol=3)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(GREY[..., 0], format, exif=exif)
    expected = np.atleast_3d(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert (
        expected.shape[:2] == check_image(data).shape == ((10, 12) if orientation > 4 else (12, 10))
    )
    np.testing.assert_allclose(decode_image(data), expected.astype(int), atol=1)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("read", [check_image, decode_image])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
def test_truncated_images_are_refused(read, format):
    data = encode(pixels(0, (64, 64, 3)), format)
    for length in (0, 20, len(data) // 2, len(data) - 100):
        with pytest.raises(UserError, match="Replace or remove"):
            read(data[:length])


def test_a_jpeg_with_a_damaged_table_fails_the_check_not_the_training():
    data = bytearray(picture(0, "JPEG"))
    data[data.index(b"\xff\xc4") + 5] = 255
    with pytest.raises(UserError, match="damaged"):
        check_image(bytes(data))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    data = picture(0)
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(UserError, match="past the limit"):
        decode_image(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])
