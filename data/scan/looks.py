"""Tells photos from masks by their pixels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

import cv2
import numpy as np

_FEW_SHADES, _MANY_SHADES = 8, 64
_MARGIN = 12  # What JPEG and soft edges leave of black and of white.
_NEARLY_ALL = 0.97


class Look(IntEnum):
    PHOTO = 0
    FLAT = 1  # Like a mask, but also like a dark frame or a silhouette.
    TWO_VALUED = 2


def look_of(grey: np.ndarray) -> Look:
    if grey.dtype != np.uint8:
        least, most = grey.min(), grey.max()
        is_drawn = ((grey == least) | (grey == most)).all()
        return Look.PHOTO if not is_drawn else Look.FLAT if least == most else Look.TWO_VALUED
    counts = cv2.calcHist([grey], [0], None, [256], [0, 256])
    if (shades := np.count_nonzero(counts)) == 2:
        return Look.TWO_VALUED
    if shades <= _FEW_SHADES and counts.max() > grey.size * 0.8:
        return Look.FLAT
    is_stark = counts[_MARGIN:-_MARGIN].sum() < (1 - _NEARLY_ALL) * grey.size
    return Look.FLAT if is_stark and counts[[0, -1]].sum() > grey.size / 2 else Look.PHOTO


def has_many_shades(pixels: np.ndarray) -> bool:
    """A mask has few values, or one that fills much of it."""
    counts = np.unique(pixels, return_counts=True)[1]
    return bool(len(counts) > _MANY_SHADES and 4 * counts.max() < counts.sum())


def masks_among(
    names: Sequence[str],
    sizes: Sequence[object],
    looks: Sequence[Look],
    alone: bool,
    in_folders: bool,
) -> list[int]:
    """The places of pictures that look drawn, and have the size of photos.

    One of two values counts `alone`. Flat ones count `in_folders` that they fill by a third.
    """
    if not any(looks):
        return []
    photos = Counter(size for size, look in zip(sizes, looks, strict=True) if not look)
    drawn = Counter(size for size, look in zip(sizes, looks, strict=True) if look)
    suspects = [
        i for i, look in enumerate(looks) if look and 3 * photos[sizes[i]] >= drawn[sizes[i]]
    ]
    folders = [name.rpartition("/")[0] for name in names]
    filled, all_in = Counter(folders[i] for i in suspects), Counter(folders)
    return [
        i
        for i in suspects
        if (alone and looks[i] == Look.TWO_VALUED)
        or (in_folders and filled[folders[i]] > 1 and 3 * filled[folders[i]] >= all_in[folders[i]])
    ]
