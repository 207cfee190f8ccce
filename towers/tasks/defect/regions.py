"""Defects as regions: the connected patches of a defect map, in the original picture's pixels.

`region_ops.py` does the same inside a graph, and tests hold the two to equal results.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from towers.data.geometry.frames import Frame

CUT = 0.5
# A faint map is cut this far below its peak, as a share of the map's range. So a region shrinks
# smoothly as its defect fades, and a flagged picture has one even if its map stays below CUT.
FAINT_DEPTH = np.float32(1 / 3)


@dataclass(frozen=True)
class Regions:
    """One row a region, the strongest first. Among equals, the larger comes first."""

    scores: np.ndarray  # The map's highest value in it.
    boxes: np.ndarray  # x, y, width and height.
    areas: np.ndarray
    kinds: np.ndarray  # Places along the last axis of the map of kinds; 0 without one.
    cells: np.ndarray  # True for the map's cells that belong to any of them.

    def __len__(self) -> int:
        return len(self.scores)


def find_regions(
    heat: np.ndarray, frame: Frame, kinds: np.ndarray | None = None, min_area: int = 0
) -> Regions:
    """The regions that a picture has if it is flagged. Cells that touch at a corner are joined."""
    shown = frame.cells_shown(heat.shape)
    strengths = np.where(shown & (heat > 0), heat, 0).astype(np.float32, copy=False)
    peak = strengths.max()
    lowest = strengths.min(where=strengths > 0, initial=peak)
    marked = shown & (strengths >= min(CUT, peak - FAINT_DEPTH * (peak - lowest)))
    count, numbered = cv2.connectedComponents(marked.astype(np.uint8), connectivity=8)
    rows, columns = np.nonzero(marked)
    numbers, values = numbered[rows, columns] - 1, strengths[rows, columns]
    down, across = frame.edges(heat.shape)

    def over_regions(function: np.ufunc, each: np.ndarray, start: float) -> np.ndarray:
        results = np.full((count - 1, *each.shape[1:]), start, each.dtype)
        function.at(results, numbers, each)
        return results

    scores = over_regions(np.maximum, values, 0)
    areas = over_regions(np.add, np.diff(down)[rows] * np.diff(across)[columns], 0).clip(1)
    starts = over_regions(np.minimum, np.stack([across[columns], down[rows]], 1), max(frame.size))
    ends = over_regions(np.maximum, np.stack([across[columns + 1], down[rows + 1]], 1), 0)
    starts = np.minimum(starts, np.subtract(frame.size[::-1], 1))  # A cell may be under a pixel.
    votes = np.zeros((count - 1, 1))
    if kinds is not None:
        (height, width), (all_rows, all_columns) = kinds.shape[:2], heat.shape
        odds = kinds[rows * height // all_rows, columns * width // all_columns]
        votes = over_regions(np.add, odds * values[:, None], 0)

    is_kept = (scores >= min(CUT, peak)) & (areas >= min_area)
    firsts = over_regions(np.minimum, np.arange(len(rows)), len(rows))
    order = np.lexsort((firsts, -areas, -scores))
    order = order[is_kept[order]]
    boxes = np.hstack([starts, (ends - starts).clip(1)])
    cells = np.append(False, is_kept)[numbered]
    return Regions(scores[order], boxes[order], areas[order], votes.argmax(1)[order], cells)
