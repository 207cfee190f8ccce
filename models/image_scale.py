"""The factor by which a defect detector resizes a data set's images, unless it is given one."""

from __future__ import annotations

import math

import numpy as np

from towers.data.scan.sizes import Sizes
from towers.models.common import shrunk_size

_PIXELS = 640 * 256
_MOST_PIXELS = 1024 * 1024  # Beyond these, tiles are the way to keep small defects.
_LEAST_SIDE = 72  # Of the longer one.
_WANTED_SIDE = 8  # One cell. A defect's side is that of a square of its area.


def usual_size(typical: tuple[int, int]) -> tuple[int, int]:
    """For data whose sizes are not known."""
    size = shrunk_size(typical, pixels=_PIXELS, least=32, multiple=32)
    return size if max(size) > 64 else (96, 96)


def scale_for(sizes: Sizes) -> float:
    """Shrinks a typical image to about 160,000 pixels, or less if its small defects need it."""
    typical = float(np.median(sizes.images.prod(axis=1)))
    scale = math.sqrt(_PIXELS / typical)
    if len(sizes.areas):
        needed = _WANTED_SIDE / math.sqrt(np.quantile(sizes.areas, 0.1))
        scale = max(scale, min(needed, math.sqrt(_MOST_PIXELS / typical)))
    if scale > 0.85:  # A little shrinking saves little, and blurs.
        scale = 1
    return float(f"{max(scale, _LEAST_SIDE / sizes.images.max()):.3g}")
