"""How large a data set's images and defects are. Imports no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from towers.data.feeding.sampler import evenly_spaced
from towers.data.geometry.resizing import Size
from towers.data.io.threads import in_threads
from towers.data.source import IGNORE_INDEX, Source
from towers.errors import UserError

_OUTLIER = 1.5  # A side this far beyond those of nearly all images is no usual one.
_CRUMB = 4  # Pixels. Soft-edged masks shed such crumbs around a real defect.


@dataclass(frozen=True)
class Sizes:
    """All in the pixels of the original images. A defect is one connected region of a mask."""

    images: np.ndarray  # [images, 2]: height and width.
    areas: np.ndarray  # [defects]: their pixels.
    lengths: np.ndarray  # [defects]: the longer side of the box around each.
    widths: np.ndarray  # [defects]: the diameter of the largest disc inside each.
    hosts: np.ndarray  # [defects, 2]: the height and width of each one's image.

    @property
    def typical(self) -> Size:
        height, width = np.median(self.images, axis=0).astype(int).tolist()
        return height, width


def measure_sizes(source: Source, most: int = 200) -> Sizes:
    """Reads at most `most` defective samples, and as many others whose size is not known."""
    marked = [i for i in np.flatnonzero(source.labels != 0).tolist() if not source.lacks_mask(i)]
    rows = []
    for found in in_threads(
        lambda i: _defects(source, i), [marked[i] for i in evenly_spaced(len(marked), most)], 4
    ):
        if isinstance(found, UserError):
            raise found
        rows += found
    table = np.array(rows, float).reshape(-1, 5)
    areas, lengths, widths = table.T[:3]
    return Sizes(image_sizes(source, most), areas, lengths, widths, table[:, 3:])


def image_sizes(source: Source, most: int = 200) -> np.ndarray:
    """Returns [images, 2]. Where they are not known, it reads at most `most` images."""
    sizes = [source.known(index).size for index in range(len(source))]
    if None in sizes:
        sizes = [source.get(i)["image"].shape[:2] for i in evenly_spaced(len(source), most)]
    return np.array(sizes, int).reshape(-1, 2)


def usual_sizes(sizes: np.ndarray) -> tuple[Size, Size]:
    """Returns the least and the most height and width, without a few that are far larger."""
    usual = np.quantile(sizes, 0.95, axis=0, method="higher")
    least, most = sizes.min(axis=0), np.where(sizes <= _OUTLIER * usual, sizes, 0).max(axis=0)
    return tuple(least.tolist()), tuple(most.tolist())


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
