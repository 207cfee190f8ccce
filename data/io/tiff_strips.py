"""Finds damage in a TIFF's compressed strips or tiles, which libtiff reads without an error."""

from __future__ import annotations

import zlib

from towers.data.io import jpeg, tiff

_JPEG, _DEFLATE = 7, (8, 32946)
_PIECE = 1 << 14  # Inflates to 16 MB at the most.


def check_strips(data: bytes) -> None:
    with tiff.only_page(data) as page:
        places = zip(page.dataoffsets, page.databytecounts, strict=False)
        strips = (data[start : start + size] for start, size in places if size)
        if page.compression == _JPEG:
            for strip in strips:
                shared = page.jpegtables  # A JPEG of their own, with a start and an end marker.
                jpeg.checked_pixels(shared[:-2] + strip[2:] if shared else strip, side=1)
        elif page.compression in _DEFLATE and page.fillorder == 1:
            for strip in strips:
                _inflate(strip)


def _inflate(strip: bytes) -> None:
    """libtiff stops once it has enough pixels, and so may never come to the checksum."""
    stream = zlib.decompressobj()
    for start in range(0, len(strip), _PIECE):
        stream.decompress(strip[start : start + _PIECE])
    if not stream.eof:
        raise ValueError("a strip has no end")
