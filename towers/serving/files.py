"""The image files of a request. Those that an exported graph cannot decode are converted."""

from __future__ import annotations

from towers.data.reading import tiff
from towers.data.reading.images import decode_image, encode_png, opened
from towers.errors import UserError

_DECODED_BY_THE_GRAPH = (b"\xff\xd8", b"\x89P", b"BM")  # How JPEG, PNG and BMP files begin.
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


def for_the_graph(what: str, file: bytes) -> bytes:
    """The same pixels as training reads, in a PNG if need be."""
    if file.startswith(_DECODED_BY_THE_GRAPH):
        return file
    try:
        return encode_png(decode_image(file))
    except UserError as error:
        raise BadFile(f"{what}: {error}", str(error)) from None
