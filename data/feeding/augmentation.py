"""Random changes to training samples, each a pure function of the sample's key."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from towers.data.feeding.moment import Moment
from towers.data.feeding.own_transforms import ADDS_ALIKE, Transform, own_transform
from towers.data.feeding.sampler import uniforms
from towers.data.feeding.sampling import Sampling
from towers.data.geometry.resizing import Size
from towers.data.geometry.roles import CLASS_MASKS, PADDING, is_blended, spatial_names
from towers.data.rows import stacked
from towers.data.source import IGNORE_INDEX, Sample
from towers.errors import UserError

_WARPS = ("shift", "scale", "rotate", "crop")
_MAX_SHIFT = 1 / 12
_MAX_ZOOM = 1.25
_MAX_TURN = 20  # Degrees.
_MIN_CROP_AREA, _MAX_CROP_ASPECT = 0.35, 4 / 3
_MAX_GAIN, _MAX_BRIGHTNESS = 1.3, 0.1


class _Dice(NamedTuple):
    """Numbers in [0, 1). Each has one use, so that one augmentation never changes another."""

    flip: float
    flip_vertical: float
    zoom: float
    area: float
    aspect: float
    y: float
    x: float
    shift_y: float
    shift_x: float
    anchor: float
    gain: float
    brightness: float
    turn: float


def load_size(size: Size, stage: Sampling) -> Size:
    """Crops come from a larger image, or they would be blurrier than what evaluation sees."""
    return (size[0] * 5 // 4, size[1] * 5 // 4) if "crop" in stage.augment else size


def transforms_of(stage: Sampling, size: Size | None, now: Moment | None = None) -> list[Transform]:
    """They turn a sample of `load_size` into one of `size`, or of the stage's window.

    Masks are widened first. Then comes one resampling for all warps, then the rest in its order.
    """
    transforms: list[Transform] = []
    if size and stage.mask_dilation:
        transforms.append(functools.partial(_dilate, stage.mask_dilation))
    if size and (stage.window or any(name in stage.augment for name in _WARPS)):
        transforms.append(functools.partial(_warp, stage, size))
    for index, given in enumerate(stage.augment):
        if not isinstance(given, str):
            transforms.append(own_transform(given, now or Moment()))
        elif size and given in _NAMED and given not in stage.augment[:index]:
            transforms.append(_NAMED[given])
    return transforms


def transformed(batch: Sample, keys: np.ndarray, transforms: Sequence[Transform]) -> Sample:
    """Each sample gets a generator that its key seeds. Reuses `batch`."""
    if not transforms:
        return batch
    samples = []
    for row, key in enumerate(keys.astype(np.uint64).tolist()):
        sample, rng = (
            {name: rows[row, ...] for name, rows in batch.items()},
            np.random.default_rng(key),
        )
        for transform in transforms:
            sample = transform(sample, rng)
        samples.append(sample)
    shapes = {str(sorted((n, v.dtype, v.shape) for n, v in each.items())) for each in samples}
    if len(shapes) > 1:
        raise UserError(ADDS_ALIKE)
    return stacked(samples)


def _dice(rng: np.random.Generator) -> _Dice:
    """From its seed, not its draws, which NumPy may change from one version to the next."""
    return _dice_of(rng.bit_generator.seed_seq.entropy)  # type: ignore[attr-defined]


@functools.lru_cache(64)
def _dice_of(key: int) -> _Dice:
    return _Dice(*uniforms(np.array([key], np.uint64), len(_Dice._fields))[0])


def _dilate(pixels: int, sample: Sample, rng: np.random.Generator) -> Sample:
    """Classes grow into the background only, and ignored pixels stay as they are."""
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * pixels + 1,) * 2)
    for name in (name for name in CLASS_MASKS if name in sample):
        mask = sample[name]
        classes = np.where(mask == IGNORE_INDEX, 0, mask)
        grown = cv2.dilate(classes if mask.dtype == np.uint8 else classes.astype(np.float32), disc)
        sample = sample | {
            name: np.where(mask == 0, grown.reshape(mask.shape), mask).astype(mask.dtype)
        }
    return sample


def _flip(die: str, axis: int, sample: Sample, rng: np.random.Generator) -> Sample:
    names = spatial_names(sample) if getattr(_dice(rng), die) < 0.5 else ()
    return sample | {name: np.flip(sample[name], axis) for name in names}


def _warp(stage: Sampling, size: Size, sample: Sample, rng: np.random.Generator) -> Sample:
    """Cut out one box, chosen by all the geometric changes together, in one resampling."""
    dice, whole = _dice(rng), np.array(sample["image"].shape[:2], float)
    output = np.minimum(stage.window or size, size)
    box = whole * output / size
    if "scale" in stage.augment:
        box /= _around_one(dice.zoom, _MAX_ZOOM)
    if "crop" in stage.augment:
        area = _MIN_CROP_AREA + (1 - _MIN_CROP_AREA) * dice.area
        aspect = _around_one(dice.aspect, _MAX_CROP_ASPECT)
        box = np.minimum(box * np.sqrt([area * aspect, area / aspect]), whole)
    place, slack = np.array([dice.y, dice.x]), whole - box
    corner = place * slack
    if "shift" in stage.augment:
        corner += (2 * np.array([dice.shift_y, dice.shift_x]) - 1) * _MAX_SHIFT * box
    marked = np.argwhere(sample["mask"]) if "mask" in sample else np.empty((0, 2))
    if PADDING in sample:
        marked = marked[sample[PADDING][marked[:, 0].astype(int), marked[:, 1].astype(int)] == 0]
    inside = ((marked > corner + 1) & (marked < corner + box - 2)).all(axis=1)
    moves = len(marked) and (stage.window or not inside.any())
    # One marked pixel is kept inside, so that the sample's label stays true.
    anchors = marked if moves else marked[inside]
    anchor = anchors[int(dice.anchor * len(anchors))] if len(anchors) else corner + box / 2
    if moves:
        corner = np.clip(anchor - (0.1 + 0.8 * place) * box, np.minimum(slack, 0), slack.clip(0))
    step = box / output
    start = np.rint(corner) + (step - 1) / 2  # Whole pixels keep an unscaled window sharp.
    matrix = np.array([[step[1], 0, start[1]], [0, step[0], start[0]]])
    if "rotate" in stage.augment:
        degrees = (2 * dice.turn - 1) * _MAX_TURN
        turn = cv2.getRotationMatrix2D((float(anchor[1]), float(anchor[0])), degrees, 1)
        matrix = turn @ np.vstack([matrix, [0, 0, 1]])
    size = int(output[0]), int(output[1])
    moved = {
        n: _resampled(sample[n], matrix, size, is_blended(n, sample[n]))
        for n in spatial_names(sample)
    }
    if PADDING in sample:  # What the box takes from beyond the edge is a mirror image too.
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST
        moved[PADDING] = cv2.warpAffine(
            sample[PADDING], matrix, size[::-1], flags=flags, borderValue=(1,)
        )
    return sample | moved


def _resampled(values: np.ndarray, matrix: np.ndarray, size: Size, blends: bool) -> np.ndarray:
    if not blends and values.dtype != np.uint8:  # OpenCV lacks some types, so their places move.
        places = np.arange(math.prod(values.shape[:2]), dtype=np.int32).reshape(values.shape[:2])
        return values.reshape(-1, *values.shape[2:])[
            _affine(places, matrix, size, cv2.INTER_NEAREST)
        ]
    method = cv2.INTER_LINEAR if blends else cv2.INTER_NEAREST
    wide = values.astype(np.float32) if values.dtype == np.float16 else values
    return _affine(wide, matrix, size, method).astype(values.dtype, copy=False)


def _affine(values: np.ndarray, matrix: np.ndarray, size: Size, method: int) -> np.ndarray:
    flags = cv2.WARP_INVERSE_MAP | method
    moved = cv2.warpAffine(
        values, matrix, size[::-1], flags=flags, borderMode=cv2.BORDER_REFLECT_101
    )
    return moved.reshape(*size, *values.shape[2:])


def _relight(sample: Sample, rng: np.random.Generator) -> Sample:
    image, dice = np.ascontiguousarray(sample["image"]), _dice(rng)
    mean, gain = float(image.mean()), _around_one(dice.gain, _MAX_GAIN)
    offset = mean * (1 - gain) + mean * (2 * dice.brightness - 1) * _MAX_BRIGHTNESS
    if image.dtype != np.uint8:
        return sample | {"image": (image * gain + offset).astype(image.dtype)}
    table = np.rint(np.arange(256) * gain + offset).clip(0, 255).astype(np.uint8)
    return sample | {"image": cv2.LUT(image, table).reshape(image.shape)}


def _around_one(die: float, limit: float) -> float:
    """From 1 / limit to limit, uniform in the logarithm."""
    return math.pow(limit, 2 * die - 1)


_NAMED: dict[str, Transform] = {
    "flip": functools.partial(_flip, "flip", 1),
    "flip_vertical": functools.partial(_flip, "flip_vertical", 0),
    "contrast": _relight,
}
