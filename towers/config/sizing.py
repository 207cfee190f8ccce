"""Chooses a new run's scale and input size, and warns if they would spoil its images."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from towers.config.settings import Settings
from towers.data.geometry.resizing import Size, covered_size
from towers.data.io.problems import some
from towers.data.scan.sizes import Sizes, measure_sizes
from towers.data.source import Source
from towers.inference.framing import Framing
from towers.internals.console import log
from towers.model import Model
from towers.tasks import task_of
from towers.tasks.defect.detection import DefectDetection

_CELL = 8  # An input's sides are multiples of it, so that a map's cells span it evenly.
_OUTLIER = 1.5  # A side this far beyond those of nearly all images does not enlarge the input.
_LOST_SIDE, _LOST_WIDTH = 3, 0.5  # In input pixels: of a square of a defect's area, and of a line.
_SQUASHED = 1.5  # The ratio of an image's two factors.
_MOSTLY_FILL = 0.25  # The share of the input that a typical image covers.
_BLIND_SHRINKING = 0.35  # A factor that is worth a warning where no mask gives the defects' size.
_FITS = 0.9  # Of the run's scale.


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
    elif count := int((images.max(axis=1) < _FITS * scale).sum()):
        warnings.append(
            f"At a scale of {scale:g}, {count} of {len(images)} images do not fit the input of "
            f"{size[0]}x{size[1]}, and are shrunk further. A larger --image_size would hold them."
        )
    filled = np.median((sizes.images * images).prod(axis=1)) / (size[0] * size[1])
    if filled < _MOSTLY_FILL:
        warnings.append(
            f"A typical image fills only {filled:.0%} of the input of {size[0]}x{size[1]}, which "
            "wastes time and memory. Turn all images the same way, or use --tile 256x256."
        )
    if not len(sizes.areas) and (factor := np.median(images.min(axis=1))) < _BLIND_SHRINKING:
        warnings.append(
            f"An input of {size[0]}x{size[1]} shrinks the images {1 / factor:.0f} times, so "
            f"defects under {_LOST_SIDE / factor:.0f} pixels across will vanish. If yours may be "
            "so small, train at full resolution with --tile 256x256, or give a larger --scale."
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


def misfit_notes(sizes: Mapping[str, Size], size: Size, framing: Framing) -> list[str]:
    """On new pictures, by name, that a run would not see as it saw those of its training."""
    notes, scale, roi = [], framing.scale, framing.roi
    if scale and sizes:
        factors = _factors(np.array(list(sizes.values())), size, scale).max(axis=1)
        if large := [name for name, f in zip(sizes, factors, strict=True) if f < _FITS * scale]:
            notes.append(
                f"{len(large)} pictures do not fit the run's input of {size[0]}x{size[1]}, and "
                f"were shrunk up to {scale / factors.min():.1f} times more than in training, which "
                f"can hide defects: {some(large, 5)}. A run with --tile takes any size."
            )
    if roi and (odd := [name for name, own in sizes.items() if not roi.fits(own)]):
        notes.append(
            f"{len(odd)} pictures have another shape than the --roi mask, so it may leave out the "
            f"wrong part of them: {some(odd, 5)}."
        )
    return notes


def _factors(originals: np.ndarray, size: Size, scale: float | None) -> np.ndarray:
    """[images, 2]: by how much each one's height and width are resized."""
    covered = [covered_size(tuple(each), size, scale) for each in originals.tolist()]
    return np.reshape(covered, (-1, 2)) / originals
