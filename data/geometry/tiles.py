"""Where the tiles of a large picture lie, and the training windows that are cut there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from towers.data.geometry.resizing import Size
from towers.data.geometry.roi import Roi, as_good, blanked, mirrored
from towers.data.geometry.roles import spatial_names
from towers.data.source import Sample

ALIGNMENT = 32  # Tiles start at multiples of this, so that their maps' cells coincide.


def aligned(size: Sequence[int]) -> Size:
    height, width = (-(-side // ALIGNMENT) * ALIGNMENT for side in size)
    return height, width


def overlap_of(side: int) -> int:
    """A defect up to this size lies whole in at least one tile."""
    return ALIGNMENT if side < 256 else 2 * ALIGNMENT


@dataclass(frozen=True)
class Tiling:
    """The tiles of one picture. It is mirrored up to `padded`, where the last tiles end."""

    picture: Size
    tile: Size

    @property
    def padded(self) -> Size:
        height, width = map(max, aligned(self.picture), self.tile)
        return height, width

    def starts(self, axis: int) -> list[int]:
        side, last = self.tile[axis], self.padded[axis] - self.tile[axis]
        return [*range(0, last, side - overlap_of(side)), last]

    def corners(self, roi: Roi | None = None) -> list[Size]:
        """Row by row, without the tiles that lie outside the region of interest."""
        corners = [(y, x) for y in self.starts(0) for x in self.starts(1)]
        if roi is None:
            return corners
        return [c for c in corners if not roi.outside_of(self.picture, self.tile, c).all()]


def window_of(sample: Sample, corner: Size, size: Size, roi: Roi | None) -> Sample:
    """Part of a sample, as a sample. It is defective if its own part of the mask says so."""
    picture = sample["image"].shape[:2]
    rows, columns = (
        mirrored(np.arange(start, start + length), side)
        for start, length, side in zip(corner, size, picture, strict=True)
    )
    window = sample | {n: sample[n][rows[:, None], columns] for n in spatial_names(sample)}
    if "mask" in sample and not window["mask"].any():
        window = as_good(window)
    return window if roi is None else blanked(window, roi.outside_of(picture, size, corner))
