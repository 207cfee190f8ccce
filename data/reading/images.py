"""Decodes images. OpenCV reads the pixels; Pillow reads the header and what OpenCV cannot."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, Image

from towers.errors import UserError

MAX_PIXELS = 175_000_000
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".gif", ".pgm", ".ppm", ".pbm"),
)

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")


@dataclass(frozen=True, slots=True)
class Header:
    format: str
    mode: str
    stored_shape: tuple[int, int]
    orientation: int  # EXIF's code, 1 to 8.

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width as a viewer shows the image."""
        height, width = self.stored_shape
        return (width, height) if self.orientation > 4 else (height, width)

    @property
    def channels(self) -> int:
        return 1 if self.mode in _GREY_MODES else 3


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


@contextmanager
def opened(data: bytes) -> Iterator[tuple[Image.Image, Header]]:
    """The image in Pillow, not yet decoded. Its content decides the format, never its name."""
    too_large = f"the image is past the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it up."
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(too_large)
            kind = "JPEG" if image.format == "MPO" else str(image.format)
            yield image, Header(kind, image.mode, (image.height, image.width), _orientation(image))
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise UserError(
            f"not an image in a known format ({', '.join(_FORMATS)}). Replace or remove it."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise UserError("the image is truncated or damaged. Replace or remove it.") from error


def _orientation(image: Image.Image) -> int:
    # TIFF has no "exif" entry, rightly so here: both libraries turn a TIFF as they read it.
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))
        code = exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers, too, pass over broken EXIF.
        return 1
    return int(code) if code in range(1, 9) else 1


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Stored pixels, turned as an EXIF orientation says."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)


def check_image(data: bytes) -> Header:
    """The header of an image that is whole, found out as cheaply as its format allows."""
    with opened(data) as (image, header):
        if header.format == "PNG":
            image.verify()
        else:
            image.draft("L", (1, 1))  # Has a JPEG decoded at an eighth of its size.
            image.load()
        return header


def decode_image(data: bytes) -> np.ndarray:
    """An upright uint8 image, [height, width, 1] or RGB [height, width, 3], without alpha."""
    with opened(data) as (image, header):
        if header.format == "JPEG" and not data.endswith(b"\xff\xd9"):
            image.load()  # OpenCV may fill a truncated JPEG with grey; Pillow refuses it.
        pixels = None
        if header.format in ("JPEG", "PNG", "BMP") and header.mode != "CMYK":
            colour = cv2.IMREAD_GRAYSCALE if header.channels == 1 else cv2.IMREAD_COLOR_RGB
            flags = colour | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        if pixels is None:
            mode = "RGB" if header.channels == 3 else "L"
            pixels = np.array(image if header.mode[0] in "IF" else image.convert(mode))
    return upright(np.atleast_3d(_eight_bit(pixels)), header.orientation)


def _eight_bit(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind != "f":
        return (pixels.clip(0, None) >> 8).clip(0, 255).astype(np.uint8)
    scale = 255 if np.nanmax(pixels) <= 1 else 1
    return np.nan_to_num(pixels * scale).clip(0, 255).round().astype(np.uint8)


def encode_png(pixels: np.ndarray) -> bytes:
    """A grey or RGB uint8 array as a PNG file's bytes."""
    return cv2.imencode(".png", np.atleast_3d(pixels)[..., ::-1])[1].tobytes()
