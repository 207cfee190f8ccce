"""Tells a copy of a picture by its pixels, also after it was saved again in another format."""

from __future__ import annotations

import cv2
import numpy as np

from towers.data.io.pixels import PixelScale
from towers.data.scan.scanner import in_threads
from towers.data.source import NO_LABEL, Source
from towers.errors import UserError

_SIDE = 12
_CELLS = _SIDE**2
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # JPEG keeps it far better than the colours.
# What saving again may do to a cell, as shares of white: to its mean, and to a single pixel.
_BIAS, _NOISE = 1.5 / 255, 30 / 255
_LEAST_PIXELS = 4 * _CELLS  # A smaller picture is too coarse to tell anything but an exact copy.
# A copy is this much nearer to its original than to the rest, past a burst of like shots.
_NEARER, _RIVAL = 0.5, 12

# A picture's brightness in each cell of a coarse grid, its number of pixels, and its label if
# that tells good from defective.
THUMBNAIL = np.dtype([("cells", "<f4", _CELLS), ("pixels", "<i8"), ("label", "<i8")])


def thumbnails(source: Source, scale: PixelScale | None) -> np.ndarray:
    """In the values of the files, whichever `scale` the source applies. Empty without images."""
    if not len(source) or "image" not in source.get(0):
        return np.zeros(0, THUMBNAIL)

    def thumbnail(index: int) -> tuple[np.ndarray, int, int]:
        sample = source.get(index)
        label = source.labels[index] if "mask" in sample or source.lacks_mask(index) else NO_LABEL
        image = np.atleast_3d(sample["image"]).astype(np.float32)
        grey = image @ _LUMA if image.shape[2] == len(_LUMA) else image.mean(axis=2)
        cells = cv2.resize(np.nan_to_num(grey), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
        low, high = (scale and scale.value_range) or (0, 1)
        return low + (high - low) * cells.ravel(), grey.size, label

    result = np.zeros(len(source), THUMBNAIL)
    for index, one in enumerate(in_threads(thumbnail, range(len(source)))):
        if isinstance(one, UserError):
            raise one
        result[index] = one
    return result


def originals(pictures: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each thumbnail, the place in `among` of the first that it is a copy of, or -1.

    Parts on a line look much alike, so being near is not enough: a copy stands out as the nearest.
    """
    from sklearn.neighbors import NearestNeighbors  # It takes a while to import.

    if not (len(pictures) and len(among)):
        return np.full(len(pictures), -1)
    known, places = np.unique(among["cells"].astype(np.float64), axis=0, return_index=True)
    search = NearestNeighbors(n_neighbors=min(_RIVAL, len(known))).fit(known)
    distances, nearest = search.kneighbors(pictures["cells"].astype(np.float64))
    found = places[nearest[:, 0]]
    apart = np.abs(pictures["cells"] - among["cells"][found]).max(axis=1)
    pixels = np.minimum(pictures["pixels"], among["pixels"][found])
    white = 255 if 1 < (top := np.abs(known).max()) < 256 else max(top, 1)
    is_near = apart <= white * (_BIAS + _NOISE * np.sqrt(_CELLS / pixels))
    is_near &= pixels >= _LEAST_PIXELS
    # A small defect on a part that was also photographed without it is no copy.
    labels = np.stack([pictures["label"], among["label"][found]])
    is_near &= (labels[0] == labels[1]) | (labels == NO_LABEL).any(axis=0)
    stands_out = distances[:, 0] < _NEARER * distances[:, -1]
    return np.where((apart == 0) | (is_near & stands_out), found, -1)
