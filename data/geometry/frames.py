"""Draws a model's map on the original picture, by the frame that the predictor gave it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from towers.data.geometry.resizing import Size, resize_image

FRAME = "frame"  # Its name among a picture's predictions.


class Frame(NamedTuple):
    """A map's cells are spread evenly over `extent`, from the picture's top left corner.

    Both are in the picture's pixels. What lies beyond `size` saw only a mirror image. The
    arithmetic is in float32, so that an exported graph gets the same whole pixels.
    """

    size: Size
    extent: tuple[float, float]

    @classmethod
    def of(cls, prediction: Mapping[str, np.ndarray]) -> Frame:
        height, width, down, across = prediction[FRAME].tolist()
        return cls((int(height), int(width)), (down, across))

    def edges(self, grid: Sequence[int]) -> list[np.ndarray]:
        """For rows and for columns: the pixel where each cell starts, and the last one's end."""
        return [
            np.minimum(np.floor(starts + 0.5), side).astype(np.int64)
            for starts, side in zip(self._starts(grid), self.size, strict=True)
        ]

    def cells_shown(self, grid: Sequence[int]) -> np.ndarray:
        """True for the cells that lie on the picture, at least in part."""
        rows, columns = self._starts(grid)
        return np.asarray((rows[:-1, None] < self.size[0]) & (columns[:-1] < self.size[1]))

    def smooth(self, heat: np.ndarray) -> np.ndarray:
        """The map on the picture's pixels, interpolated."""
        steps = np.divide(self.extent, heat.shape)
        cells = np.minimum(np.ceil(self.size / steps).astype(int) + 1, heat.shape)
        height, width = np.maximum(np.rint(cells * steps).astype(int), self.size).tolist()
        part = heat[: cells[0], : cells[1]].astype(np.float32, copy=False)
        return resize_image(part, (height, width))[: self.size[0], : self.size[1]]

    def blocky(self, cells: np.ndarray) -> np.ndarray:
        """The map on the picture's pixels, each with its cell's value."""
        down, across = map(np.diff, self.edges(cells.shape))
        return cells.repeat(across, axis=1).repeat(down, axis=0)

    def _starts(self, grid: Sequence[int]) -> list[np.ndarray]:
        return [
            np.arange(count + 1, dtype=np.float32) * (np.float32(extent) / np.float32(count))
            for count, extent in zip(grid, self.extent, strict=False)
        ]
