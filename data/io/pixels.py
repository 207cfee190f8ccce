"""Brings the values of industrial cameras, of more than 8 bits, to the scale of a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from towers.errors import UserError

Range = tuple[float, float]

_GAP = 4  # An extreme this many spans away from all other values stands for "no data".
_REACH = 2  # A lone pixel this many spans away from the rest of its image is hot or dead.
_MOST_FILLS = 2  # Values for "no data" on each side.
_LARGEST_SPOT = 4  # Of hot pixels that touch. More are something that the image shows.
FOURTEEN_BITS = 2**14


@dataclass(frozen=True)
class PixelScale:
    """Without a range, images are 8-bit. With one, they become float32 from 0 to 1."""

    value_range: Range | None = None
    takes_bytes: bool = True  # Whether the run was trained on 8-bit files.
    top_bits: bool = False  # Whether it cuts every file to 8 bits, also where that loses detail.

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if self.top_bits and pixels.dtype.kind == "f":
            pixels = np.nan_to_num(pixels * (255 if np.nanmax(pixels) <= 1 else 1))
            return pixels.clip(0, 255).round().astype(np.uint8)
        if self.top_bits and pixels.dtype != np.uint8:
            return (pixels.clip(0, None) >> 8).clip(0, 255).astype(np.uint8)
        if self.takes_bytes:
            pixels = as_bytes(pixels)
        if self.value_range is None:
            return pixels
        low, high = self.value_range
        scaled = (pixels.astype(np.float64) - low) / (high - low)
        return np.nan_to_num(scaled.clip(0, 1)).astype(np.float32)

    def checked(self, pixels: np.ndarray) -> np.ndarray:
        """For a file that no scan has looked at."""
        if not self.takes_bytes:
            self.check(pixels.dtype.name, span_of(pixels))
        scaled = self(pixels)
        if self.top_bits and pixels.dtype != np.uint8 and np.ptp(scaled) <= 1 and np.ptp(pixels):
            raise UserError(
                f"the image is {pixels.dtype}, and this run reads 8 bits, which leave nothing of "
                "it. Train a new run on such files."
            )
        return scaled

    def check(self, pixel_type: str, span: Range | None) -> None:
        """Refuses an image that would reach the model as one flat shade."""
        if self.takes_bytes or self.value_range is None:
            return
        low, high = self.value_range
        scale = f"the run's values go from {low:g} to {high:g}"
        if pixel_type == "uint8":
            raise UserError(f"the image has 8 bits, but {scale}. Give the camera's own file.")
        if span and (span[0] > 2 * high - low or span[1] < 2 * low - high):
            raise UserError(
                f"its values go from {span[0]:g} to {span[1]:g}, but {scale}. Check the "
                "camera's settings, or train with a wider --value_range."
            )


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """As uint8, where the scale is beyond doubt: 8 bits in a wider type, or a full 16 bits."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16:
        top, rest = np.divmod(pixels, 256)
        is_widened = np.array_equal(top, rest) or not rest.any()
        if is_widened or np.ptp(span_of(pixels)) > FOURTEEN_BITS:
            return top.astype(np.uint8)
    elif pixels.dtype.kind == "f":
        levels = pixels * (255 if pixels.max() <= 1 else 1)
        whole = np.rint(levels).clip(0, 255)
        if np.allclose(levels, whole, rtol=0, atol=1e-3):
            return whole.astype(np.uint8)
    raise UserError(
        "the image is {} with values from {:g} to {:g}, but the run's images have 8 bits. "
        "Convert it as those were, or train on such files only.".format(
            pixels.dtype.name, *span_of(pixels)
        )
    )


def extremes_of(pixels: np.ndarray) -> Range:
    values = pixels[np.isfinite(pixels)]
    if not values.size:
        raise UserError("the image holds no number. Replace or remove it.")
    return float(values.min()), float(values.max())


def span_of(pixels: np.ndarray) -> Range:
    """The lowest and highest value, leaving out hot pixels and those that mean "no data"."""
    low, high = map(np.float64, _without_fills(pixels))
    known = (pixels >= low) & (pixels <= high)
    smooth = cv2.medianBlur(np.where(known, pixels, pixels[known][0]).astype(np.float32), 3)
    low, high = np.float64(smooth.min()), np.float64(smooth.max())
    if reach := _REACH * (high - low):
        known &= ~_isolated(known & ((pixels < low - reach) | (pixels > high + reach)))
    return extremes_of(pixels[known])


def _without_fills(pixels: np.ndarray) -> Range:
    """Peels off the outermost values, and keeps those that lie near the rest."""
    layers, values = [extremes_of(pixels)], pixels
    while len(layers) <= _MOST_FILLS:
        least, most = map(np.float64, layers[-1])
        values = values[(values > least) & (values < most)]
        if not values.size or values.min() == values.max():
            break
        layers.append(extremes_of(values))
    low, high = layers.pop()
    for lower, higher in reversed(layers):
        reach = _GAP * (high - low)
        low = lower if low - lower <= reach else low
        high = higher if higher - high <= reach else high
    return low, high


def _isolated(far: np.ndarray) -> np.ndarray:
    """A median also removes a thin scratch, whose pixels touch each other."""
    if not far.any():
        return far
    plane = np.asarray(np.atleast_3d(far).any(axis=2))
    spots = np.asarray(cv2.connectedComponents(plane.astype(np.uint8))[1], np.int32)
    is_small = np.bincount(spots[plane], minlength=1) <= _LARGEST_SPOT
    return far & is_small[spots].reshape(*plane.shape, *[1] * (far.ndim - 2))


def joined(spans: Sequence[Range]) -> Range:
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    return low, high if high > low else low + max(1, abs(low))
