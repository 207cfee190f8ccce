"""Decodes images. Pillow reads the header, and the pixels that no faster library can."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import ExifTags, Image

from towers.data.io import jpeg, tiff
from towers.data.io.pixels import as_bytes, extremes_of, span_of
from towers.data.io.tiff_strips import check_strips
from towers.data.source import Known
from towers.errors import UserError

MAX_PIXELS = 175_000_000
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".gif", ".pgm", ".ppm", ".pbm"),
)
OTHER_PICTURES = (".heic", ".heif", ".avif", ".jp2", ".jxl", ".dng")  # None of these is read.

_PREVIEW = 128  # The least side to which a JPEG is shrunk as it is checked.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")


class TooLarge(UserError):
    def __init__(self, message: str = "") -> None:
        limit = f"the image is past the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it up."
        super().__init__(message or limit)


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
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise TooLarge
            kind = "JPEG" if image.format == "MPO" else str(image.format)
            yield image, Header(kind, image.mode, (image.height, image.width), _orientation(image))
    except Image.DecompressionBombError as error:
        raise TooLarge from error
    except Image.UnidentifiedImageError as error:
        raise UserError(
            f"not an image in a known format ({', '.join(_FORMATS)}). Replace or remove it."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise UserError("the image is truncated or damaged. Replace or remove it.") from error


def _orientation(image: Image.Image) -> int:
    # TIFF has no "exif" entry, rightly so here: both libraries turn a TIFF as they read it.
    if "exif" not in image.info:
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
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
        _check_compressed_data(image, data)
        if header.format == "JPEG" and jpeg.checked_pixels(data, side=1) is not None:
            return header
        if header.format != "PNG":
            image.draft("L", (1, 1))  # Has a JPEG decoded at an eighth of its size.
            image.load()
        return header


def _check_compressed_data(image: Image.Image, data: bytes) -> None:
    """The checks of these formats that decoding leaves out."""
    if image.format == "PNG":
        image.verify()
    elif image.format == "TIFF":
        check_strips(data)


def inspect_image(data: bytes, stored_white: bool = False) -> tuple[Header, Known, np.ndarray]:
    """Checks an image. Also returns its pixels, perhaps in grey and shrunk, to compare it by."""
    if not _is_deep(data):
        header, pixels = _preview(data)
        return header, Known(header.shape, "uint8"), pixels
    pixels, header = _deep_pixels(data, stored_white)
    if pixels.dtype == np.uint8:
        return header, Known(header.shape, "uint8"), pixels
    known = Known(header.shape, pixels.dtype.name, span_of(pixels), extremes_of(pixels))
    try:
        as_bytes(pixels)
    except UserError:
        return header, replace(known, fits_bytes=False), pixels
    return header, known, pixels


def _preview(data: bytes) -> tuple[Header, np.ndarray]:
    with opened(data) as (image, header):
        _check_compressed_data(image, data)
        pixels = None
        if header.format == "JPEG":
            pixels = jpeg.checked_pixels(data, side=_PREVIEW)
            image.draft("L", (_PREVIEW, _PREVIEW))
        elif header.format == "PNG":
            flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION
            if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
                return header, decode_first_picture(data)
        pixels = np.asarray(image.convert("L")) if pixels is None else pixels
    return header, upright(pixels, header.orientation)


def decode_pixels(data: bytes, stored_white: bool = False) -> np.ndarray:
    """An upright image, [height, width, 1] or RGB [height, width, 3], with its file's values.

    With `stored_white`, a deep TIFF that says "white is zero" is not inverted.
    """
    if _is_deep(data):
        return _deep_pixels(data, stored_white)[0]
    with opened(data) as (image, header):
        _check_compressed_data(image, data)
        if header.format == "JPEG":
            pixels = jpeg.checked_pixels(data, "GRAY" if header.channels == 1 else "RGB")
            if pixels is not None and header.mode != "CMYK":  # Pillow rounds its inks otherwise.
                return upright(pixels, header.orientation)
    return decode_first_picture(data)


def _is_deep(data: bytes) -> bool:
    """Whether it may have more than 8 bits. A file of several pictures is refused."""
    if data.startswith(b"\xff\xd8"):
        return False
    if tiff.is_tiff(data):
        with tiff.only_page(data) as page:
            return bool(page.bitspersample not in range(9) or page.sampleformat != 1)
    with opened(data) as (image, header):
        if getattr(image, "is_animated", False):
            raise UserError("the file holds several pictures. Save each as a file of its own.")
    return header.format == "PPM" or (header.format == "PNG" and data[24] == 16)


def _deep_pixels(data: bytes, stored_white: bool) -> tuple[np.ndarray, Header]:
    if tiff.is_tiff(data):
        with tiff.only_page(data) as page:
            if page.imagelength * page.imagewidth > MAX_PIXELS:
                raise TooLarge
            pixels, is_upright = tiff.pixels_of(page, data)
            pixels = pixels if stored_white else tiff.with_black_lowest(page, pixels)
            turn = 1 if is_upright else int(page.tags.valueof("Orientation", 1))
        pixels = upright(pixels.astype(pixels.dtype.newbyteorder("=")), turn)
        height, width, channels = pixels.shape
        return pixels, Header("TIFF", "RGB" if channels == 3 else "F", (height, width), 1)
    header = check_image(data)
    if header.format == "PPM":  # Pillow would stretch 12 bits to 16, and cut colour to 8.
        stored = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if stored is not None and stored.dtype != np.uint8:
            return np.ascontiguousarray(np.atleast_3d(stored)[..., ::-1]), header
    pixels = decode_first_picture(data)
    if header.format == "PNG" and data[25] == 4:  # Grey with alpha, which Pillow calls RGBA.
        return pixels[..., :1], replace(header, mode="I")
    return pixels, header


def decode_first_picture(data: bytes) -> np.ndarray:
    """Upright and without alpha, by Pillow or OpenCV. Both pass over some damage inside a file."""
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
    return upright(np.atleast_3d(pixels), header.orientation)


def encode_png(pixels: np.ndarray) -> bytes:
    """A grey or RGB array of 8 or 16 bits as a PNG file's bytes."""
    return cv2.imencode(".png", np.atleast_3d(pixels)[..., ::-1])[1].tobytes()
