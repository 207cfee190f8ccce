"""How large a data set's images and defects are. Imports no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from towers.data.scan.scanner import in_threads
from towers.data.source import IGNORE_INDEX, Source
from towers.errors import UserError

_CRUMB = 4  # Pixels. Soft-edged masks shed such crumbs around a real defect.


@dataclass(frozen=True)
class Sizes:
    """All in the pixels of the original images. A defect is one connected region of a mask."""

    images: np.ndarray  # [images, 2]: height and width.
    areas: np.ndarray  # [defects]: their pixels.
    lengths: np.ndarray  # [defects]: the longer side of the box around each.
    widths: np.ndarray  # [defects]: the diameter of the largest disc inside each.
    hosts: np.ndarray  # [defects, 2]: the height and width of each one's image.


def measure_sizes(source: Source, most: int = 200) -> Sizes:
    """Reads at most `most` defective samples, and as many others whose size is not known."""
    sizes = [source.known(index).size for index in range(len(source))]
    if None in sizes:
        picks = _spread(np.arange(len(source)), most)
        sizes = [source.get(index)["image"].shape[:2] for index in picks]
    marked = [i for i in np.flatnonzero(source.labels != 0).tolist() if not source.lacks_mask(i)]
    rows = []
    for found in in_threads(lambda i: _defects(source, i), _spread(np.array(marked), most), 4):
        if isinstance(found, UserError):
            raise found
        rows += found
    table = np.array(rows, float).reshape(-1, 5)
    areas, lengths, widths = table.T[:3]
    return Sizes(np.array(sizes, int).reshape(-1, 2), areas, lengths, widths, table[:, 3:])


def _spread(indices: np.ndarray, most: int) -> list[int]:
    places = np.linspace(0, len(indices) - 1, min(most, len(indices))).astype(int)
    return [int(index) for index in indices[places]]


def _defects(source: Source, index: int) -> list[tuple[float, ...]]:
    if (mask := source.get(index).get("mask")) is None:
        return []
    marked = ((mask > 0) & (mask != IGNORE_INDEX)).reshape(mask.shape[:2]).astype(np.uint8)
    _, regions, stats, _ = cv2.connectedComponentsWithStats(marked)
    defects = []
    for number, (left, top, width, height, area) in enumerate(stats[1:].tolist(), 1):
        if area <= _CRUMB and 10 * area < stats[1:, cv2.CC_STAT_AREA].max():
            continue
        inside = np.pad(regions[top : top + height, left : left + width] == number, 1)
        depth = float(cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, 5).max())
        thickness = min(max(1, round(2 * depth - 1)), width, height)
        defects.append((area, max(width, height), thickness, *marked.shape))
    return defects
