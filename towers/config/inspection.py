"""The settings that say how a run inspects pictures: tiles, and the region of interest."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from towers.config.settings import Settings
from towers.data.feeding.windows import Windows
from towers.data.geometry.roi import Roi
from towers.data.geometry.tiles import ALIGNMENT, aligned
from towers.data.io.images import opened, upright
from towers.data.io.problems import naming
from towers.data.source import Dataset, Source
from towers.errors import UserError
from towers.internals.console import log
from towers.runs import documents

_TILE_SIDES = range(2 * ALIGNMENT, 4096 + 1)


def with_tile(settings: Settings, given: Mapping[str, Any]) -> Settings:
    """A tile is the model's input. `given` is what the user said, as opposed to defaults."""
    if settings.tile is None:
        return settings
    tile = aligned(settings.tile)
    if not all(side in _TILE_SIDES for side in tile):
        raise UserError(
            f"A tile's sides must be from {_TILE_SIDES[0]} to {_TILE_SIDES[-1]} pixels. Try "
            "--tile 256x256."
        )
    if given.get("scale") or given.get("image_size") not in (None, settings.tile, tile):
        raise UserError(
            "--tile keeps pictures at their full resolution, and the tile is the model's input. "
            "Leave out --image_size and --scale."
        )
    if tile != settings.tile:
        log.info("Tiles are {}x{}, since their sides are multiples of {}.".format(*tile, ALIGNMENT))
    return dataclasses.replace(settings, tile=tile, image_size=tile, scale=None)


def read_roi(path: str) -> Roi:
    """Bright is inspected, and dark or transparent is left out."""
    content = documents.read_bytes(path)
    with naming(f"--roi {path}"), opened(content) as (image, header):
        pixels = upright(np.array(image.convert("RGBA")), header.orientation)
    brightness = pixels[..., :3].max(axis=2) * (pixels[..., 3] > 127)
    if not brightness.any():
        raise UserError(f"--roi {path} is all black. Paint the part to inspect white.")
    return Roi(brightness <= brightness.max() // 2)


def check_roi_fits(roi: Roi, picture: Sequence[int]) -> None:
    if not roi.fits(picture):
        raise UserError(
            f"The --roi mask has another shape than the pictures, which are typically "
            f"{picture[0]}x{picture[1]}. Draw it over one of them."
        )
    log.info(f"The region of interest is {1 - roi.outside.mean():.0%} of each picture.")


def as_trained_on(source: Source, tile: tuple[int, int] | None, roi: Roi | None) -> Source:
    """The samples that training will draw from, for counting them."""
    return Windows(source, tile, roi, 0) if tile and not source.is_stream else source


def with_windows(
    dataset: Dataset, tile: tuple[int, int] | None, roi: Roi | None, cache_gb: float
) -> Dataset:
    """With tiles, the training split becomes windows. The other splits stay whole pictures."""
    if tile is None:
        return dataset
    if dataset.train.is_stream:
        raise UserError("--tile picks its windows, which a streamed tf.data.Dataset cannot give.")
    windows = Windows(dataset.train, tile, roi, cache_gb * 2**30)
    log.info(
        f"  Training sees {len(windows)} windows of {tile[0]}x{tile[1]}, "
        f"{np.count_nonzero(windows.labels)} of them with a defect."
    )
    if windows.pictures_left_out:
        log.info(f"  It leaves out the {windows.pictures_left_out} defects without a mask.")
    unlabelled = dataset.unlabelled and Windows(dataset.unlabelled, tile, roi, cache_gb * 2**30)
    return dataclasses.replace(dataset, train=windows, unlabelled=unlabelled)
