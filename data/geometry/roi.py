"""The region of interest: the part of every picture that is inspected."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import cv2
import numpy as np

from towers.data.geometry.resizing import Size
from towers.data.geometry.roles import CLASS_MASKS
from towers.data.source import NO_KIND, Sample

_MOST_PIXELS = 2**22  # A larger mask is shrunk, since every export holds a copy.
MOST_STRETCH = 1.1  # Between the shapes of the mask and of a picture.


class Roi:
    """A mask that is stretched over each picture. `outside` is true where nothing is inspected."""

    def __init__(self, outside: np.ndarray) -> None:
        self._set(outside)
        if outside.size > _MOST_PIXELS:
            factor = math.sqrt(_MOST_PIXELS / outside.size)
            size = (int(outside.shape[0] * factor), int(outside.shape[1] * factor))
            self._set(self.outside_of(size, size))

    def _set(self, outside: np.ndarray) -> None:
        self.outside = outside
        self.counts = cv2.integral(outside.astype(np.uint8))

    @property
    def checksum(self) -> str:
        return "{}x{}, {:08x}".format(*self.outside.shape, zlib.crc32(self.outside.tobytes()))

    def fits(self, picture: Sequence[int]) -> bool:
        height, width = self.outside.shape
        return abs(math.log(height / width * picture[1] / picture[0])) <= math.log(MOST_STRETCH)

    def outside_of(self, picture: Size, window: Size, corner: Size = (0, 0)) -> np.ndarray:
        """For a window on a picture that is mirrored beyond its ends: the pixels that are left out.

        A pixel that is partly outside counts as outside, so that no trace of a fixture is seen.
        """
        spans = []
        for side, length, start, own in zip(
            picture, window, corner, self.outside.shape, strict=True
        ):
            places = mirrored(np.arange(start, start + length), side)
            spans.append((places * own // side, -(-(places + 1) * own // side)))
        (top, bottom), (left, right) = spans
        rows = self.counts[bottom] - self.counts[top]
        return np.asarray(rows[:, right] > rows[:, left])


def mirrored(places: np.ndarray, side: int) -> np.ndarray:
    """The pixels that stand at these places when a side is continued by mirroring."""
    places = places % (2 * side)
    return np.minimum(places, 2 * side - 1 - places)


def blanked(sample: Sample, outside: np.ndarray) -> Sample:
    """The image with its own mean outside, which shifts no normaliser, and no defect there."""
    image = sample["image"].copy()
    inside = image[~outside]
    count = max(len(inside), 1)
    if image.dtype.kind == "f":
        image[outside] = inside.sum(axis=0, dtype=np.float64) / count
    else:
        image[outside] = inside.sum(axis=0, dtype=np.int64) // count
    masks = {name: sample[name] * ~outside for name in CLASS_MASKS if name in sample}
    is_gone = "mask" in sample and sample["mask"].any() and not masks["mask"].any()
    return (as_good(sample) if is_gone else sample) | masks | {"image": image}


def as_good(sample: Sample) -> Sample:
    """For a sample whose defects have all been cut away."""
    values = {"label": 0, "kind": NO_KIND}
    return sample | {n: np.full_like(sample[n], v) for n, v in values.items() if n in sample}
