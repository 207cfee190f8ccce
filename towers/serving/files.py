"""The image files of a request. Those that an exported graph cannot decode are converted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from towers.data.geometry.resizing import resize_image
from towers.data.io import tiff
from towers.data.io.images import (
    MAX_PIXELS,
    TooLarge,
    check_image,
    decode_pixels,
    encode_png,
    opened,
)
from towers.data.io.pixels import as_bytes
from towers.errors import UserError
from towers.serving.refusal import Refusal
from towers.tasks.drawing import as_rgb

_PREVIEW = 900  # Its longer side, at the most.
_JPEG, _PNG = b"\xff\xd8", b"\x89P"
_DECODED_BY_THE_GRAPH = (_JPEG, _PNG, b"BM")  # How JPEG, PNG and BMP files begin.
_HOW = 'Send each file whole, as {"b64": "..."}.'


def count_pixels(what: str, file: bytes, max_pixels: int) -> int:
    """From its header alone, since a small file may claim an enormous size."""
    limit = min(max_pixels, MAX_PIXELS)
    try:
        height, width = _size_of(file)
        if height * width <= limit:
            return height * width
        found = f"{what} has {height}x{width} pixels,"
    except TooLarge:
        found = f"{what} is"
    except UserError as error:
        raise Refusal(400, f"{what}: {error} {_HOW}", str(error)) from None
    advice = "Shrink it" + ", or raise --max_pixels" * (limit < MAX_PIXELS)
    raise Refusal(413, f"{found} past the limit of {limit:,} pixels. {advice}.", past_limit(limit))


def past_limit(pixels: int) -> str:
    return f"it has more than the {pixels:,} pixels that this server takes. Shrink it."


def _size_of(file: bytes) -> tuple[int, int]:
    if tiff.is_tiff(file):
        with tiff.only_page(file) as page:
            return page.imagelength, page.imagewidth
    with opened(file) as (_, header):
        return header.shape


def for_the_graph(what: str, file: bytes, stored_white: bool) -> bytes:
    """The same pixels as training reads, in a PNG if need be."""
    with _blamed(what):
        if file.startswith((_JPEG, _PNG)):
            check_image(file)  # TensorFlow paints over some damage, and names the rest obscurely.
        if file.startswith(_DECODED_BY_THE_GRAPH):
            return file
        return encode_png(_as_in_a_png(decode_pixels(file, stored_white)))


def preview(file: bytes, max_pixels: int, stored_white: bool) -> tuple[bytes, tuple[int, int]]:
    """Returns a small PNG of the picture, turned as the model sees it, and its own size."""
    count_pixels("The file", file, max_pixels)
    with _blamed("The file"):
        pixels = as_rgb(decode_pixels(file, stored_white))
    scale = min(_PREVIEW / max(size := pixels.shape[:2]), 1)
    height, width = (max(round(side * scale), 1) for side in size)
    return encode_png(resize_image(pixels, (height, width))), size


@contextlib.contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise Refusal(400, f"{what}: {error}", str(error)) from None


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
