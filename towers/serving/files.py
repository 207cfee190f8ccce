"""The image files of a request. Those that an exported graph cannot decode are converted."""

from __future__ import annotations

import contextlib

import numpy as np

from towers.data.io import tiff
from towers.data.io.images import check_image, decode_pixels, encode_png, opened
from towers.data.io.pixels import as_bytes
from towers.errors import UserError

_JPEG = b"\xff\xd8"
_DECODED_BY_THE_GRAPH = (_JPEG, b"\x89P", b"BM")  # How JPEG, PNG and BMP files begin.
_HOW = 'Send each file whole, as {"b64": "..."}.'


class BadFile(UserError):
    """`cause` says what is wrong and what to do, in words for someone who knows no API."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


def size_of(what: str, file: bytes) -> tuple[int, int]:
    """From its header alone."""
    try:
        if tiff.is_tiff(file):
            with tiff.only_page(file) as page:
                return page.imagelength, page.imagewidth
        with opened(file) as (_, header):
            return header.shape
    except UserError as error:
        raise BadFile(f"{what}: {error} {_HOW}", str(error)) from None


def for_the_graph(what: str, file: bytes, stored_white: bool) -> bytes:
    """The same pixels as training reads, in a PNG if need be."""
    try:
        if file.startswith(_JPEG):
            check_image(file)  # TensorFlow paints over damage inside it.
        if file.startswith(_DECODED_BY_THE_GRAPH):
            return file
        return encode_png(_as_in_a_png(decode_pixels(file, stored_white)))
    except UserError as error:
        raise BadFile(f"{what}: {error}", str(error)) from None


def _as_in_a_png(pixels: np.ndarray) -> np.ndarray:
    """In 8 or 16 bits, with no value changed. The graph knows which of the two its run takes."""
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    with contextlib.suppress(UserError):
        return as_bytes(pixels)
    whole = np.nan_to_num(pixels).clip(0, np.iinfo(np.uint16).max).astype(np.uint16)
    if np.array_equal(whole, pixels):
        return whole
    raise UserError(
        "the image has fractions, or values outside 0 to 65535, which an export takes only as a "
        "tensor. Score this file with towers predict."
    )
