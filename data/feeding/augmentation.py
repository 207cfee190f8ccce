"""Random changes to training samples, each a pure function of the sample's key."""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np

from towers.data.feeding.resizing import Size
from towers.data.feeding.sampler import uniforms
from towers.data.feeding.sampling import Sampling
from towers.data.source import Sample

_WARPS = {"shift", "scale", "rotate", "crop"}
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


def augment(batch: Sample, keys: np.ndarray, stage: Sampling, size: Size) -> Sample:
    """Turn a batch of `load_size` into one of `size`, or of the stage's window. Reuses `batch`."""
    if not (stage.augment or stage.window or stage.mask_dilation):
        return batch
    dice = uniforms(keys, len(_Dice._fields))
    if stage.mask_dilation and "mask" in batch:
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * stage.mask_dilation + 1,) * 2)
        batch["mask"] = np.stack([cv2.dilate(mask, disc) for mask in batch["mask"]])
    pictures = [name for name in ("image", "mask") if name in batch]
    if stage.window or _WARPS & set(stage.augment):
        warped = [
            _warp({name: batch[name][row] for name in pictures}, _Dice(*dice[row]), stage, size)
            for row in range(len(keys))
        ]
        batch |= {name: np.stack([sample[name] for sample in warped]) for name in pictures}
    for flip, axis in (("flip", 2), ("flip_vertical", 1)):
        if flip in stage.augment:
            rows = dice[:, _Dice._fields.index(flip)] < 0.5
            for name in pictures:
                batch[name][rows] = np.flip(batch[name][rows], axis)
    if "contrast" in stage.augment:
        batch["image"] = np.stack(
            [_relight(image, _Dice(*row)) for image, row in zip(batch["image"], dice, strict=True)]
        )
    return batch


def _warp(sample: Sample, dice: _Dice, stage: Sampling, size: Size) -> Sample:
    """Cut out one box, chosen by all the geometric changes together, in one resampling."""
    whole = np.array(sample["image"].shape[:2], float)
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
    return {
        name: cv2.warpAffine(
            picture,
            matrix,
            (int(output[1]), int(output[0])),
            flags=cv2.WARP_INVERSE_MAP
            | (cv2.INTER_NEAREST if name == "mask" else cv2.INTER_LINEAR),
            borderMode=cv2.BORDER_REFLECT_101,
        ).reshape(*output, *picture.shape[2:])
        for name, picture in sample.items()
    }


def _relight(image: np.ndarray, dice: _Dice) -> np.ndarray:
    mean, gain = float(image.mean()), _around_one(dice.gain, _MAX_GAIN)
    offset = mean * (1 - gain) + mean * (2 * dice.brightness - 1) * _MAX_BRIGHTNESS
    if image.dtype != np.uint8:
        return (image * gain + offset).astype(image.dtype)
    table = np.rint(np.arange(256) * gain + offset).clip(0, 255).astype(np.uint8)
    return cv2.LUT(image, table).reshape(image.shape)


def _around_one(die: float, limit: float) -> float:
    """From 1 / limit to limit, uniform in the logarithm."""
    return math.pow(limit, 2 * die - 1)
