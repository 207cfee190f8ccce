"""Brings training images and masks to a model's input size, as `fitting.py` does pictures."""

from __future__ import annotations

import math

import cv2
import numpy as np

from towers.data.geometry.roles import is_blended
from towers.errors import UserError

Size = tuple[int, int]
# Enlarging leaves many pixels midway between two levels, where each library's float error would
# pick the side. So they are first rounded to this many steps a level, which restores the tie.
TIE_STEPS = 128


def covered_size(original: Size, size: Size, scale: float | None) -> Size:
    """How much of an input of `size` a picture covers, from the top left. A mirror fills the rest.

    Without a scale, the picture is stretched over all of it. With one it keeps its shape, and is
    shrunk further only if it would not fit.
    """
    if scale is None:
        return size
    factor = min(scale, size[0] / original[0], size[1] / original[1])
    height, width = (
        min(max(math.floor(side * factor + 0.5), 1), most)
        for side, most in zip(original, size, strict=True)
    )
    return height, width


def mirror_to(values: np.ndarray, size: Size) -> np.ndarray:
    """A blank margin would have an edge of its own, and would shift a normaliser's statistics."""
    margins = [(0, size[0] - values.shape[0]), (0, size[1] - values.shape[1])]
    return np.pad(values, margins + [(0, 0)] * (values.ndim - 2), "symmetric")


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Shrink by area, then enlarge bilinearly, in float32 with rounding only at the end."""
    if image.shape[:2] == size:
        return image
    pixels: np.ndarray = image.astype(np.float32)
    shrunk = (min(size[0], image.shape[0]), min(size[1], image.shape[1]))
    for (height, width), method in ((shrunk, cv2.INTER_AREA), (size, cv2.INTER_LINEAR)):
        if pixels.shape[:2] != (height, width):
            pixels = cv2.resize(pixels, (width, height), interpolation=method)
    pixels = pixels.reshape(*size, *image.shape[2:])
    if image.dtype.kind != "f":
        pixels = np.rint(pixels if shrunk == size else np.rint(pixels * TIE_STEPS) / TIE_STEPS)
    return pixels.astype(image.dtype)


def resize_classes(mask: np.ndarray, size: Size) -> np.ndarray:
    """Class indices are picked, never blended."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for new, old in zip(size, mask.shape, strict=False)
    )
    return mask[rows[:, None], columns]


def resize_by_role(name: str, values: np.ndarray, size: Size) -> np.ndarray:
    return (resize_image if is_blended(name, values) else resize_classes)(values, size)


def resize_defects(mask: np.ndarray, size: Size) -> np.ndarray:
    """A pixel is a defect if any part of it is, so that thin cracks survive shrinking."""
    covered = cv2.resize((mask > 0).astype(np.float32), size[::-1], interpolation=cv2.INTER_AREA)
    return (covered > 1e-3).astype(np.uint8)


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    if image.shape[2] == channels:
        return image
    if image.shape[2] != 1 and not (channels == 1 and image.shape[2] in (3, 4)):
        raise UserError(
            f"An image of shape {image.shape} cannot be given {channels} channels. Its axes must "
            "be height, width and channels, in that order."
        )
    if channels == 1:
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    return np.repeat(image, channels, axis=2)
