"""Chooses a new run's scale and input size, or tiles where shrinking would lose its defects."""

from __future__ import annotations

import dataclasses

import numpy as np

from towers.config.settings import Settings
from towers.data.geometry.fitting import LEAST_OF_SCALE
from towers.data.geometry.resizing import Size, covered_size
from towers.data.geometry.tiles import aligned
from towers.data.scan.sizes import Sizes, measure_sizes, usual_sizes
from towers.data.source import Source
from towers.errors import UserError
from towers.internals.console import log
from towers.model import Model
from towers.tasks import task_of

_CELL = 8  # An input's sides are multiples of it, so that a map's cells span it evenly.
_LOST_SIDE, _LOST_WIDTH = 3, 0.5  # In input pixels: of a square of a defect's area, and of a line.
_SQUASHED = 1.5  # The ratio of an image's two factors.
_MOSTLY_FILL = 0.25  # The share of the input that a typical image covers.
_BLIND_SHRINKING = 0.35  # A factor that the user must choose, if no mask gives the defects' size.
_TILE, _LARGEST_TILE = 256, 1024


def sized_for(source: Source, settings: Settings, model: Model) -> Settings:
    """The settings of a new run on these training samples, after any warnings."""
    is_defect = bool(task_of(model).maps)
    if settings.tile or not (settings.scale or is_defect) or "image" not in source.get(0):
        return settings
    sizes, is_chosen = measure_sizes(source), bool(settings.scale or settings.image_size)
    settings = sized(settings, model, sizes)
    size = settings.image_size or model.image_size(sizes.typical)
    loss = loss_of_defects(sizes, size, settings.scale)
    if loss and settings.scale and not is_chosen:
        return _instead_of_shrinking(settings, sizes, loss)
    remedy = " Train at full resolution with --tile 256x256, or give a larger --scale."
    for warning in [
        *size_warnings(sizes, size, settings.scale),
        *([loss + remedy] if loss else []),
    ]:
        log.warning(warning)
    return settings


def _instead_of_shrinking(settings: Settings, sizes: Sizes, loss: str) -> Settings:
    if not len(sizes.areas):
        raise UserError(
            f"{loss} No mask tells how small yours are, so choose: --scale {settings.scale:g} "
            "shrinks them so, a larger --scale less, and --tile 256x256 not at all. With tiles, a "
            "model that learns from defects needs a few masks."
        )
    # A tile should be clearly larger than most defects, since the model sees nothing beyond it.
    side = int(np.clip(2 * np.quantile(np.sqrt(sizes.areas), 0.9), _TILE, _LARGEST_TILE))
    tile = aligned(np.minimum(side, usual_sizes(sizes.images)[1]).tolist())
    log.info("{} So the run uses tiles of {}x{}; --scale overrules that.".format(loss, *tile))
    return dataclasses.replace(settings, tile=tile, image_size=tile, scale=None)


def sized(settings: Settings, model: Model, sizes: Sizes) -> Settings:
    """Fills in the scale and the input size. An `image_size` that is given alone stretches."""
    if settings.image_size:
        return settings
    if not (scale := settings.scale or model.image_scale(sizes)):
        return settings
    largest = usual_sizes(sizes.images)[1]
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
    elif count := int((images.max(axis=1) < LEAST_OF_SCALE * scale).sum()):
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
    return warnings


def loss_of_defects(sizes: Sizes, size: Size, scale: float | None) -> str:
    """Says which defects would vanish by shrinking. Empty if hardly any would."""
    shrinks = f"An input of {size[0]}x{size[1]} shrinks"
    if not len(sizes.areas):
        if (
            factor := np.median(_factors(sizes.images, size, scale).min(axis=1))
        ) >= _BLIND_SHRINKING:
            return ""
        return (
            f"{shrinks} the images {1 / factor:.0f} times, so defects under "
            f"{_LOST_SIDE / factor:.0f} pixels across would vanish."
        )
    factors = _factors(sizes.hosts, size, scale)
    sides, widths = np.sqrt(sizes.areas * factors.prod(axis=1)), sizes.widths * factors.min(axis=1)
    # A speck that is not shrunk is as visible as it ever was.
    lost = ((sides < _LOST_SIDE) | (widths < _LOST_WIDTH)) & (factors.min(axis=1) < 0.75)
    if lost.mean() < 0.1:
        return ""
    return (
        f"{shrinks} {lost.sum()} of {len(lost)} measured defects away: they are typically "
        f"{np.median(sizes.widths[lost]):.0f} pixels wide and {np.median(sizes.lengths[lost]):.0f} "
        f"long, and become {np.median(widths[lost]):.1f} wide."
    )


def _factors(originals: np.ndarray, size: Size, scale: float | None) -> np.ndarray:
    """[images, 2]: by how much each one's height and width are resized."""
    covered = [covered_size(tuple(each), size, scale) for each in originals.tolist()]
    return np.reshape(covered, (-1, 2)) / originals
