"""Large pictures as a source of small windows, for training."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict

import cv2
import numpy as np

from towers.data.feeding.sampler import uniforms
from towers.data.geometry.resizing import Size, resize_classes
from towers.data.geometry.roi import Roi
from towers.data.geometry.roles import DEFECT_EXTRAS
from towers.data.geometry.tiles import Tiling, window_of
from towers.data.source import Sample, Source
from towers.errors import UserError

_MASKS = {"mask", *DEFECT_EXTRAS}
_WINDOWS_A_DEFECT = 8
_MOST_DEFECTS = 32  # Of one picture. The tiles cover the others too.


class Windows(Source):
    """Each picture's tiles, and some more that have its defects at other places.

    A defective picture without a mask gives none, since no window's label would be known.
    """

    def __init__(self, source: Source, tile: Size, roi: Roi | None, cache_bytes: float) -> None:
        self._source, self._tile, self._roi = source, tile, roi
        self._kept: dict[int, Sample] = {}
        self.pictures_left_out, windows = 0, []
        # Defects first: they are few, and half of a balanced batch, so keeping them pays most.
        for index in np.argsort(-source.labels, kind="stable").tolist():
            sample = self._read(index)
            if sample["label"] > 0 and "mask" not in sample:
                self.pictures_left_out += 1
                continue
            windows += [(index, *window) for window in self._windows(sample, index)]
            cache_bytes -= sum(values.nbytes for values in sample.values() if any(values.strides))
            if cache_bytes >= 0:
                self._kept[index] = sample
        self._places = [(index, corner) for index, corner, _ in windows]
        self.pictures = np.array([index for index, _ in self._places])  # Each window's.
        labels = [label for *_, label in windows]
        if self.pictures_left_out and not any(labels):
            raise UserError(
                "--tile needs masks, which tell the windows that hold a defect, but no training "
                "defect has one. Draw a few, or learn from good parts with --model patchcore."
            )
        names = [f"{source.names[index]} at {x},{y}" for index, (y, x) in self._places]
        super().__init__(labels, names, [source.groups[index] for index, _ in self._places])
        self.channels = source.channels
        self._recent = functools.lru_cache(2)(self._read)  # For a pass that goes in order.
        self._locks = defaultdict[int, threading.Lock](threading.Lock)

    def get(self, index: int) -> Sample:
        picture, corner = self._places[index]
        with self._locks[picture]:  # Or every thread would decode the same picture.
            sample = self._kept.get(picture) or self._recent(picture)
        return window_of(sample, corner, self._tile, self._roi)

    def _read(self, index: int) -> Sample:
        """A blank mask becomes a view of a single 0, which takes no memory."""
        sample = whole_sample(self._source, index)
        for name in _MASKS & set(sample):
            if not (mask := sample[name]).any():
                sample[name] = np.broadcast_to(mask.dtype.type(0), mask.shape)
        return sample

    def _windows(self, sample: Sample, index: int) -> list[tuple[Size, int]]:
        tiling = Tiling(sample["image"].shape[:2], self._tile)
        corners = tiling.corners(self._roi)
        if sample["label"] <= 0:
            return [(corner, int(sample["label"])) for corner in corners]
        marked = sample["mask"] > 0
        if self._roi is not None:
            marked &= ~self._roi.outside_of(tiling.picture, tiling.picture)
        corners += _around_defects(marked, tiling, index)
        height, width = self._tile
        return [((y, x), int(marked[y : y + height, x : x + width].any())) for y, x in corners]


def whole_sample(source: Source, index: int) -> Sample:
    """As arrays, with its label, an axis of channels, and masks of the image's size."""
    given = {"label": source.labels[index], **source.get(index)}
    sample = {name: np.asarray(values) for name, values in given.items()}
    size = sample["image"].shape[:2]
    for name in _MASKS & set(sample):
        if (mask := sample[name]).shape != size:
            sample[name] = resize_classes(mask, size) if mask.any() else np.zeros(size, mask.dtype)
    return sample | {"image": np.atleast_3d(sample["image"])}


def _around_defects(marked: np.ndarray, tiling: Tiling, key: int) -> list[Size]:
    """Corners of windows that each have a point of a defect's outline, away from their edges."""
    outlines = cv2.findContours(marked.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    chosen = sorted(outlines, key=len, reverse=True)[:_MOST_DEFECTS] * _WINDOWS_A_DEFECT
    dice = uniforms(np.array([key]), 3 * len(chosen)).reshape(-1, 3)
    last = np.maximum(np.subtract(tiling.picture, tiling.tile), 0)
    corners = []
    for outline, die in zip(chosen, dice, strict=True):
        point = outline[int(die[0] * len(outline)), 0, ::-1]
        y, x = np.clip(point - (0.1 + 0.8 * die[1:]) * tiling.tile, 0, last).astype(int).tolist()
        corners.append((y, x))
    return corners
