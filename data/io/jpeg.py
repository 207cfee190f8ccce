"""Finds damage inside a JPEG, which libjpeg would paint over with a warning.

simplejpeg raises libjpeg's first warning as an error. That may be a harmless one, with a grave one
behind it, so a file that draws any is looked at more closely.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import Image

_START, _END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # The end, or one that starts a segment.
_RESTART = re.compile(rb"\xff([\xd0-\xd7])")
_BASELINE, _PROGRESSIVE, _SCAN, _FIRST_OF_METADATA = 0xC0, 0xC2, 0xDA, 0xE0
# The code lengths of the standard's table, which cameras use. With it, no picture gives _ZEROS.
_USUAL_TABLE = bytes([0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125])
_ZEROS = bytes(64)
_SLACK = 16  # Bytes at the end of coded data that may be either the picture's or padding.
_FILLER = bytes(range(37, 101))

Part = tuple[bytes, bytes]  # A segment and, if it starts a scan, the coded data behind it.


def checked_pixels(data: bytes, colours: str = "GRAY", side: int = 0) -> np.ndarray | None:
    """The stored pixels, or None for a sound file with quirks. Damage raises ValueError.

    With a `side`, they are decoded at down to an eighth of their size, but no smaller than that.
    """
    parts = list(_parts(data))
    try:
        pixels = simplejpeg.decode_jpeg(data, colours, min_height=side, min_width=side)
    except ValueError:
        _check_despite_quirks(parts)
        pixels = None
    # A decoder can find its way again behind a hole, and then has nothing to report.
    is_usual = _is(_BASELINE, parts) and any(_USUAL_TABLE in segment for segment, _ in parts)
    if is_usual and _has_hole(parts):
        raise ValueError("a stretch is zeroed")
    return pixels


def _parts(data: bytes) -> Iterator[Part]:
    """The first picture, without metadata and without stray bytes between its segments."""
    found = _MARKER.search(data)
    while found and found[0] != _END:
        start, kind = found.start(), found[0][1]
        end = found.end() + int.from_bytes(data[start + 2 : start + 4])
        found = _MARKER.search(data, end)
        if kind < _FIRST_OF_METADATA:
            yield data[start:end], data[end : found and found.start()] if kind == _SCAN else b""


def _check_despite_quirks(parts: list[Part]) -> None:
    if _is(_PROGRESSIVE, parts) and not _has_all_scans(parts):
        raise ValueError("its last scans are missing")
    try:
        simplejpeg.decode_jpeg(_joined(parts), "GRAY", min_height=1, min_width=1)
        return
    except ValueError as error:
        complaint = str(error)
    if unused := re.search(r"(\d+) extraneous bytes", complaint):
        is_damaged = not _is_padding(int(unused[1]), parts)
    else:
        is_damaged = complaint.startswith("Corrupt")
    # Bytes behind the coded data change the picture only if that data runs short.
    if is_damaged or _preview(parts, b"") != _preview(parts, _FILLER):
        raise ValueError(complaint)


def _is_padding(unused: int, parts: list[Part]) -> bool:
    """Unused bytes may also be the picture's own rest, after damage has put the decoder ahead."""
    pieces = (piece for _, coded in parts for piece in _intervals(coded))
    unused -= max(len(piece) - len(piece.rstrip(b"\0")) for piece in pieces)
    if not _is(_PROGRESSIVE, parts):
        return unused <= _SLACK or not _has_hole(parts)  # Some cameras pad with stale data.
    return unused <= 4 * _SLACK


def _has_all_scans(parts: list[Part]) -> bool:
    """Whether a progressive file gives the last bit of all 64 coefficients of each colour."""
    colours = next(segment[9] for segment, _ in parts if segment[1] == _PROGRESSIVE)
    scans = (segment for segment, _ in parts if segment[1] == _SCAN)
    spans = ((scan[4], *scan[-3:]) for scan in scans)
    given = sum(count * (last - first + 1) for count, first, last, bits in spans if not bits % 16)
    return given >= 64 * colours


def _is(process: int, parts: list[Part]) -> bool:
    return any(segment[1] == process for segment, _ in parts)


def _has_hole(parts: list[Part]) -> bool:
    scans = (coded for _, coded in parts if _ZEROS in coded)
    return any(_ZEROS in piece.rstrip(b"\0") for coded in scans for piece in _intervals(coded))


def _intervals(coded: bytes) -> list[bytes]:
    """What lies between the restart markers, which count from 0 to 7 over and over."""
    pieces = _RESTART.split(coded)
    if any(marker[0] % 8 != number % 8 for number, marker in enumerate(pieces[1::2])):
        raise ValueError("a restart interval is missing")
    return [piece.rstrip(b"\xff") for piece in pieces[::2]]


def _preview(parts: list[Part], filler: bytes) -> bytes:
    """The pixels, with `filler` in place of any padding, and as a further interval of each scan."""

    def refilled(coded: bytes) -> Iterator[bytes]:
        for number, piece in enumerate(_intervals(coded)):
            yield piece[: len(piece.rstrip(b"\0")) + _SLACK] + filler
            yield bytes([0xFF, 0xD0 + number % 8])
        yield filler

    changed = [(segment, coded and b"".join(refilled(coded))) for segment, coded in parts]
    with Image.open(io.BytesIO(_joined(changed)), formats=["JPEG"]) as image:
        if not _is(_PROGRESSIVE, parts):  # Its later scans do not show at a smaller size.
            image.draft(image.mode, (1, 1))
        return image.tobytes()


def _joined(parts: list[Part]) -> bytes:
    return _START + b"".join(segment + coded for segment, coded in parts) + _END
