"""Large pictures as overlapping tiles: where they lie, and how their maps are joined."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from towers.data.geometry.frames import Frame
from towers.data.geometry.resizing import Size
from towers.data.geometry.roi import Roi, as_good, blanked, mirrored
from towers.data.geometry.roles import spatial_names
from towers.data.source import Sample
from towers.errors import UserError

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

    @property
    def frame(self) -> Frame:
        return Frame(self.picture, self.padded)

    def starts(self, axis: int) -> list[int]:
        side, last = self.tile[axis], self.padded[axis] - self.tile[axis]
        return [*range(0, last, side - overlap_of(side)), last]

    def corners(self, roi: Roi | None = None) -> list[Size]:
        """Row by row, without the tiles that lie outside the region of interest."""
        corners = [(y, x) for y in self.starts(0) for x in self.starts(1)]
        if roi is None:
            return corners
        return [c for c in corners if not roi.outside_of(self.picture, self.tile, c).all()]

    def shares(self, axis: int, cells: int) -> dict[int, np.ndarray]:
        """By a tile's start, the weight of each of its `cells`. At every place they add up to 1."""
        side, starts = self.tile[axis], self.starts(axis)
        cell, fade = cell_size(side, cells), fade_of(side, cells)
        totals = np.zeros(self.padded[axis] // cell, np.float32)
        for start in starts:
            totals[start // cell :][:cells] += fade
        return {start: fade / totals[start // cell :][:cells] for start in starts}


def fade_of(side: int, cells: int) -> np.ndarray:
    """A tile's weight fades towards its edges, where it sees the least around a cell.

    So the joined map has no step, even where each tile is normalised by its own statistics.
    """
    middles = (np.arange(cells, dtype=np.float32) + 0.5) * (side / cells)
    return np.asarray(np.minimum(np.minimum(middles, side - middles) / overlap_of(side), 1) ** 2)


def cell_size(side: int, cells: int) -> int:
    if side % cells or ALIGNMENT % (side // cells):
        raise UserError(
            f"The model turns a tile's side of {side} pixels into {cells} cells, so the maps of "
            f"neighbouring tiles do not line up. --tile needs cells whose side divides {ALIGNMENT}."
        )
    return side // cells


class JoinedMap:
    """One map of a whole picture, to which each tile's is added as it arrives."""

    def __init__(self, tiling: Tiling, shape: Sequence[int]) -> None:
        self._shares = [tiling.shares(axis, shape[axis]) for axis in (0, 1)]
        self._cell = [cell_size(tiling.tile[axis], shape[axis]) for axis in (0, 1)]
        grid = (side // cell for side, cell in zip(tiling.padded, self._cell, strict=True))
        self.cells = np.zeros((*grid, *shape[2:]), np.float32)

    def add(self, corner: Size, cells: np.ndarray) -> None:
        weights = np.outer(self._shares[0][corner[0]], self._shares[1][corner[1]])
        place = self.cells[corner[0] // self._cell[0] :, corner[1] // self._cell[1] :]
        place[: cells.shape[0], : cells.shape[1]] += (cells.T * weights.T).T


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
