"""A data set's classes, and what the values in its segmentation masks mean."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from towers.data.encoded import MaskDecoder
from towers.data.masks import Colour, decode_class_mask
from towers.data.problems import Problems, some
from towers.data.source import IGNORE_INDEX

DEFECT_CLASSES = ("good", "defect")

_SHADE_GAP = 16  # Values this far apart were chosen to be seen, not to count classes.


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    palette: tuple[Colour, ...] = ()
    file: str = ""  # Where the names come from.


def interpret_masks(
    classes: Classes,
    pixel_counts: np.ndarray,
    mask_values: Mapping[str, np.ndarray],
    problems: Problems,
) -> tuple[Classes, MaskDecoder, list[str]]:
    """The classes, the decoder and notes for masks that hold these values.

    It takes all masks to tell: 255 is the ignore index among class indices, but it is the
    foreground of a black and white mask.
    """
    table, notes = _value_table(pixel_counts, len(classes.names))
    used = table[np.flatnonzero(pixel_counts)]
    count = max(2, int(used[used != IGNORE_INDEX].max(initial=0)) + 1)
    if not classes.names:
        names = tuple(f"class_{i}" for i in range(max(count, len(classes.palette))))
        classes = replace(classes, names=names)
    for where, values in mask_values.items():
        wrong = values[(table[values] >= len(classes.names)) & (table[values] != IGNORE_INDEX)]
        if wrong.size:
            problems.add(
                where,
                f"the mask holds class {some(wrong)}, but {classes.file} names only 0 to "
                f"{len(classes.names) - 1}. Add the class, or use {IGNORE_INDEX} to ignore pixels.",
            )
    if pixel_counts[IGNORE_INDEX] and table[IGNORE_INDEX] == IGNORE_INDEX:
        notes.append(f"Mask pixels with the value {IGNORE_INDEX} are ignored.")
    return classes, partial(_decode, classes.palette, table), notes


def _value_table(pixel_counts: np.ndarray, class_count: int) -> tuple[np.ndarray, list[str]]:
    """The class of each stored value, and a note unless that is the value itself."""
    table = np.arange(256, dtype=np.uint8)
    values = np.flatnonzero(pixel_counts)
    if len(values) < 2 or values[values != IGNORE_INDEX].max() in range(1, class_count):
        return table, []
    if np.diff(values).min() >= _SHADE_GAP and class_count in (0, len(values)):
        table[values] = np.arange(len(values))
        return table, [
            f"Mask values {some(values, 16)} are read as classes 0 to {len(values) - 1}."
        ]
    # Soft edges hold many shades, all of them rare beside pure black and white.
    shades = pixel_counts[1:255]
    soft = len(values) > _SHADE_GAP and shades[127:].any() and shades.max() < pixel_counts[255]
    if soft and class_count in (0, 2) and shades.sum() < pixel_counts[[0, 255]].sum():
        note = "The masks are black and white with soft edges; values from 128 up are class 1."
        return (table >= 128).astype(np.uint8), [note]
    return table, []


def _decode(palette: tuple[Colour, ...], table: np.ndarray, data: bytes) -> np.ndarray:
    return table[decode_class_mask(data, palette)]
