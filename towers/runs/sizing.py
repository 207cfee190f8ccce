"""Chooses a new run's scale and input size, and warns if they would spoil its images."""

from __future__ import annotations

import dataclasses

import numpy as np

from towers.console import log
from towers.data.feeding.resizing import Size, covered_size
from towers.data.sizes import Sizes, measure_sizes
from towers.data.source import Source
from towers.model import Model
from towers.runs.settings import Settings
from towers.tasks import task_of
from towers.tasks.defect import DefectDetection

_CELL = 8  # An input's sides are multiples of it, so that a map's cells span it evenly.
_OUTLIER = 1.5  # A side this far beyond those of nearly all images does not enlarge the input.
_LOST_SIDE, _LOST_WIDTH = 3, 0.5  # In input pixels: of a square of a defect's area, and of a line.
_SQUASHED = 1.5  # The ratio of an image's two factors.


def sized_for(source: Source, settings: Settings, model: Model) -> Settings:
    """The settings of a new run on these training samples, after any warnings."""
    is_measured = settings.scale or isinstance(task_of(model), DefectDetection)
    if settings.tile or not is_measured or "image" not in source.get(0):
        return settings
    sizes = measure_sizes(source)
    settings = sized(settings, model, sizes)
    height, width = np.median(sizes.images, axis=0).astype(int).tolist()
    size = settings.image_size or model.image_size((height, width))
    for warning in size_warnings(sizes, size, settings.scale):
        log.warning(warning)
    return settings


def sized(settings: Settings, model: Model, sizes: Sizes) -> Settings:
    """Fills in the scale and the input size. An `image_size` that is given alone stretches."""
    if settings.image_size:
        return settings
    if not (scale := settings.scale or model.image_scale(sizes)):
        return settings
    usual = np.quantile(sizes.images, 0.95, axis=0, method="higher")
    largest = np.where(sizes.images <= _OUTLIER * usual, sizes.images, 0).max(axis=0)
    height, width = (int(-(-max(round(side * scale), 1) // _CELL) * _CELL) for side in largest)
    return dataclasses.replace(settings, scale=scale, image_size=(height, width))


def size_warnings(sizes: Sizes, size: Size, scale: float | None) -> list[str]:
    warnings, images = [], _factors(sizes.images, size, scale)
    if scale is None:
        ratios = images[:, 0] / images[:, 1]
        # A stretch that all images share does no harm.
        if (spread := ratios.max() / ratios.min()) > _SQUASHED:
            warnings.append(
                f"The images differ in shape, and stretching all to {size[0]}x{size[1]} squashes "
                f"some {spread:.1f} times as much as others. To keep their shapes, give --scale, "
                "or leave out --image_size."
            )
    elif count := int((images.max(axis=1) < 0.9 * scale).sum()):
        warnings.append(
            f"At a scale of {scale:g}, {count} of {len(images)} images do not fit the input of "
            f"{size[0]}x{size[1]}, and are shrunk further. A larger --image_size would hold them."
        )
    factors = _factors(sizes.hosts, size, scale)
    sides, widths = np.sqrt(sizes.areas * factors.prod(axis=1)), sizes.widths * factors.min(axis=1)
    # A speck that is not shrunk is as visible as it ever was.
    lost = ((sides < _LOST_SIDE) | (widths < _LOST_WIDTH)) & (factors.min(axis=1) < 0.75)
    if lost.any() and lost.mean() >= 0.1:
        warnings.append(
            f"An input of {size[0]}x{size[1]} shrinks {lost.sum()} of {len(lost)} measured defects "
            f"away: they are typically {np.median(sizes.widths[lost]):.0f} pixels wide and "
            f"{np.median(sizes.lengths[lost]):.0f} long, and become {np.median(widths[lost]):.1f} "
            "wide. Train at full resolution with --tile 256x256, or give a larger --scale."
        )
    return warnings


def _factors(originals: np.ndarray, size: Size, scale: float | None) -> np.ndarray:
    """[images, 2]: by how much each one's height and width are resized."""
    covered = [covered_size(tuple(each), size, scale) for each in originals.tolist()]
    return np.reshape(covered, (-1, 2)) / originals
