"""Pictures of images, masks and heat maps, as uint8 RGB."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np

from towers.data.geometry.resizing import resize_classes, resize_image, with_channels

_RED = np.array((255, 32, 0), np.float32)


def as_rgb(image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8:
        spread = float(np.ptp(image)) or 1.0
        image = ((image - image.min()) / spread * 255).astype(np.uint8)
    return with_channels(image if image.shape[2] == 3 else image[..., :1], 3)


def heat_overlay(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Red over the image, as strong as `heat`, which is from 0 to 1 and of any size."""
    strength = 0.7 * resize_image(heat.astype(np.float32), image.shape[:2])[..., None]
    return (as_rgb(image) * (1 - strength) + strength * _RED).astype(np.uint8)


def marked_overlay(image: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Red over the pixels where `marked` is true. All others stay as they are."""
    picture = np.array(as_rgb(image))
    picture[marked] = (picture[marked] + _RED) / 2
    return picture


def class_overlay(
    image: np.ndarray, classes: np.ndarray, palette: Sequence[Sequence[int]]
) -> np.ndarray:
    colours = class_colours(palette)[resize_classes(classes, image.shape[:2])]
    return cv2.addWeighted(as_rgb(image), 0.5, colours, 0.5, 0)


def class_colours(palette: Sequence[Sequence[int]]) -> np.ndarray:
    """A colour for each of 256 indices: the data's own, else black and then well-spread hues."""
    hues = np.full((1, 256, 3), 255, np.uint8)
    hues[..., 0] = (np.arange(-1, 255) * 111) % 180
    colours = cv2.cvtColor(hues, cv2.COLOR_HSV2RGB)[0]
    colours[0], colours[255] = 0, 255
    colours[: len(palette)] = np.reshape(palette, (-1, 3))
    return colours
