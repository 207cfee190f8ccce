"""The factor by which a defect detector resizes a data set's images, unless it is given one."""

from __future__ import annotations

import math

import numpy as np

from towers.data.scan.sizes import Sizes

_MOST_PIXELS = 1024 * 1024  # Beyond these, tiles are the way to keep small defects.
_LEAST_SIDE = 72  # Of the longer one.
_WANTED_SIDE = 8  # One cell. A defect's side is that of a square of its area.


def scale_for(sizes: Sizes, pixels: int) -> float:
    """Shrinks a typical image to about `pixels` pixels, or less if its small defects need it."""
    typical = float(np.median(sizes.images.prod(axis=1)))
    scale = math.sqrt(pixels / typical)
    if len(sizes.areas):
        needed = _WANTED_SIDE / math.sqrt(np.quantile(sizes.areas, 0.1))
        scale = max(scale, min(needed, math.sqrt(_MOST_PIXELS / typical)))
    if scale > 0.85:  # A little shrinking saves little, and blurs.
        scale = 1
    return float(f"{max(scale, _LEAST_SIDE / sizes.images.max()):.3g}")
