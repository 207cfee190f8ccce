"""TIFF files of more than 8 bits, many of which Pillow clips or does not open."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import tifffile

from towers.errors import UserError

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Damage is reported with the file's name.

_GREY_OR_RGB = (0, 1, 2, 32803)  # Photometric codes. The last is a sensor's raw mosaic.
_SIDE_PAGES = 0b101  # The bits that mark a thumbnail and a transparency mask.


def is_tiff(data: bytes) -> bool:
    return data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@contextmanager
def only_page(data: bytes) -> Iterator[Any]:
    """The file's page, not yet decoded. Thumbnails do not count as pages."""
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            first: Any = file.pages[0]
            pages = sum(not getattr(page, "subfiletype", 0) & _SIDE_PAGES for page in file.pages)
            # ImageJ writes a long stack as one page with the other pictures behind it.
            pages = max(pages, first.imagedepth, (file.imagej_metadata or {}).get("images", 1))
            if pages > 1:
                raise UserError(f"the file holds {pages} pages. Save each as a file of its own.")
            yield first
    except UserError:
        raise
    except Exception as error:  # Damage surfaces as any error of the codec that meets it.
        raise UserError("the image is truncated or damaged. Replace or remove it.") from error


def _channels(page: Any) -> int:
    is_plain = page.photometric in _GREY_OR_RGB and page.samplesperpixel <= 4
    if page.dtype is None or page.dtype.kind not in "uif" or not is_plain:
        raise UserError("the image is neither grey nor RGB. Save one or three of its bands.")
    return 1 if page.samplesperpixel < 3 else 3


def pixels_of(page: Any, data: bytes) -> tuple[np.ndarray, bool]:
    """[height, width, 1 or 3] in the stored type, and whether it has been turned upright."""
    channels = _channels(page)
    is_packed = page.bitspersample != 8 * page.dtype.itemsize
    if page.compression in (1, 8, 32946) and page.predictor in (1, 2) and not is_packed:
        pixels = page.asarray()
        pixels = np.moveaxis(pixels, 0, 2) if page.axes[0] == "S" else np.atleast_3d(pixels)
        return pixels[..., :channels], False
    # OpenCV has the other codecs, but it mixes up the planes of a deep colour image.
    if page.axes[0] == "S":
        raise UserError("its colours lie in separate, compressed planes. Save it uncompressed.")
    decoded = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if decoded is None or decoded.dtype != page.dtype.newbyteorder("="):
        raise UserError("the image is damaged, or compressed in a rare way. Save it uncompressed.")
    pixels = np.atleast_3d(decoded)
    if is_packed:  # OpenCV moves 10 to 14 bits to the top of 16.
        pixels = pixels >> (8 * pixels.itemsize - page.bitspersample)
    return pixels[..., :channels][..., ::-1], True


def with_black_lowest(page: Any, pixels: np.ndarray) -> np.ndarray:
    """As viewers show a page that says "white is zero", and as Pillow reads one of 8 bits."""
    if page.photometric != 0:
        return pixels
    if pixels.dtype.kind == "i":
        return ~pixels
    return np.asarray(
        pixels.dtype.type(1 if pixels.dtype.kind == "f" else 2**page.bitspersample - 1) - pixels
    )


def encode_tiff(pixels: np.ndarray) -> bytes:
    file, is_grey = io.BytesIO(), pixels.shape[2] == 1
    planes = pixels[..., 0] if is_grey else pixels
    tifffile.imwrite(file, planes, photometric="minisblack" if is_grey else "rgb", compression=8)
    return file.getvalue()
