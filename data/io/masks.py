"""Decodes masks, with Pillow, because OpenCV turns a palette's indices into colours."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from towers.data.geometry.resizing import resize_classes
from towers.data.io.images import opened, upright
from towers.data.source import IGNORE_INDEX
from towers.errors import UserError

Colour = tuple[int, int, int]

SHADE_GAP = 16  # Values this far apart were chosen to be seen, not to count classes.

LARGEST_INDEX = 32  # A mask with nothing brighter numbers its defects; it does not shade them.
VOID_COLOUR = (224, 224, 192)  # Pascal VOC's outline, which many tools copy.


def decode_defect_mask(data: bytes) -> np.ndarray:
    """0 or 1 for each pixel, from a 0/1, 0/255, palette, soft-edged, colour or alpha mask."""
    with opened(data) as (image, header):
        strength = _strength(image)
    peak = strength.max()
    if header.format == "JPEG" and peak > LARGEST_INDEX:
        defect = strength > peak / 2  # Compression leaves faint specks around every edge.
    elif peak <= LARGEST_INDEX or np.count_nonzero(strength) == np.sum(strength == peak):
        defect = strength > 0
    else:
        defect = _above_half_height(strength)
    return upright(defect.astype(np.uint8), header.orientation)


def _strength(image: Image.Image) -> np.ndarray:
    """How strongly each pixel is marked; 0 is background."""
    if image.mode == "P" and "transparency" not in image.info:
        indices = np.asarray(image)
        brightness = np.zeros(256, np.uint8)
        colours = np.reshape(image.getpalette() or [], (-1, 3))
        brightness[: len(colours)] = colours.max(axis=1)
        used = brightness[np.flatnonzero(image.histogram())]
        # Black is the background wherever the palette has it. Failing that, index 0 is.
        if np.sum(used == 0) == 1:
            return cv2.LUT(indices, brightness)
        return (indices > 0).astype(np.uint8)
    if image.mode != "P" and len(image.getbands()) == 1:
        return np.asarray(image)
    red, green, blue, alpha = map(np.asarray, image.convert("RGBA").split())
    brightest = np.maximum(np.maximum(red, green), blue)
    if alpha.min() == 255:
        return brightest
    visible = np.ceil(brightest * (alpha / np.float32(255)))
    return visible if visible.any() or alpha.all() else alpha  # Black ink on a clear layer.


def _above_half_height(strength: np.ndarray) -> np.ndarray:
    """Cuts each blob at half of its own peak, so a faint defect survives beside a bright one."""
    count, numbered = cv2.connectedComponents((strength > 0).astype(np.uint8))
    blobs = np.asarray(numbered, np.int32)
    marked = blobs > 0
    peaks = np.zeros(count, np.float32)
    np.maximum.at(peaks, blobs[marked], strength[marked])
    return strength > peaks[blobs] / 2


def decode_class_mask(data: bytes, palette: Sequence[Colour] = ()) -> np.ndarray:
    """The stored class index of each pixel. Only a true colour mask goes through `palette`."""
    with opened(data) as (image, header):
        if image.mode == "LA":
            pixels = np.array(image.getchannel("L"))
        else:
            pixels = np.array(image if len(image.getbands()) == 1 else image.convert("RGB"))
    if pixels.ndim == 3:
        pixels = _indices_of_colours(pixels, palette)
    elif pixels.dtype == np.bool_:
        pixels = pixels != 0  # Pillow stores True as 255.
    elif pixels.dtype != np.uint8:
        pixels = np.where(pixels == 65535, IGNORE_INDEX, pixels)
        if (wrong := pixels[~np.isin(pixels, np.arange(256))]).size:
            raise UserError(f"the mask holds the value {wrong[0]}. Use class indices up to 254.")
    return upright(pixels.astype(np.uint8), header.orientation)


def _indices_of_colours(pixels: np.ndarray, palette: Sequence[Colour]) -> np.ndarray:
    weights = np.array([1 << 16, 1 << 8, 1], np.int32)
    codes = pixels @ weights
    indices = np.full(codes.shape, -1, np.int16)
    for index, colour in [(IGNORE_INDEX, VOID_COLOUR), *enumerate(palette)]:
        indices[codes == np.dot(colour, weights)] = index
    if palette and indices.min() >= 0:
        return indices
    grey = codes == pixels[..., 0] * weights.sum()
    if grey.all():  # Indices, saved with three equal channels.
        return pixels[..., 0]
    unknown = pixels[indices < 0] if palette else pixels[~grey]
    raise UserError(
        f"the mask's colour {tuple(unknown[0].tolist())} belongs to no class. List each class "
        "with its colour in class_dictionary.csv (name,r,g,b), or save class indices."
    )


def align(mask: np.ndarray, size: tuple[int, int], orientation: int) -> np.ndarray:
    """The mask on the upright image. Some tools draw on the stored pixels, ignoring EXIF."""
    if mask.shape == size:
        return mask
    if orientation > 4 and not _is_similar(mask.shape, size):
        mask = upright(mask, orientation) if _is_similar(mask.shape[::-1], size) else mask
    if not _is_similar(mask.shape, size):
        raise UserError(
            "the mask is {}x{} but its image is {}x{} (height x width), which is another aspect "
            "ratio. Save it at the image's size.".format(*mask.shape, *size)
        )
    return mask if mask.shape == size else resize_classes(mask, size)


def _is_similar(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether the larger size, shrunk by one factor, rounds to the smaller."""
    (height, width), (full_height, full_width) = sorted((tuple(one), tuple(other)))
    return abs(height * full_width - width * full_height) < max(full_height, full_width)
