"""A data set's classes, and what the values in its segmentation masks mean."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from towers.data.lists import whole_number
from towers.data.masks import Colour, decode_class_mask
from towers.data.problems import Problems, some
from towers.data.source import IGNORE_INDEX
from towers.errors import UserError

MaskDecoder = Callable[[bytes], np.ndarray]

DEFECT_CLASSES = ("good", "defect")

SHADE_GAP = 16  # Values this far apart were chosen to be seen, not to count classes.


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    palette: tuple[Colour, ...] = ()
    file: str = ""  # Where the names come from.
    first_number: int = 0  # What that file calls the first class.
    notes: tuple[str, ...] = ()

    def or_named_by(self, labels: Iterable[str]) -> Classes:
        """These classes or, if no file names any, the labels in sorted order."""
        if self.names:
            return self
        names = {_plain(label): label for label in sorted(set(labels), reverse=True)}
        order = sorted(names, key=lambda key: (isinstance(key, str), key))
        return replace(self, names=tuple(names[key] for key in order))

    def index(self, label: str) -> int:
        """The class that a label means, by name or else by its number in the class list."""
        if (found := self._indices.get(label, self._indices.get(_plain(label)))) is not None:
            return found
        number = whole_number(label)
        if self.file and number is not None and 0 <= number - self.first_number < len(self.names):
            return number - self.first_number
        raise UserError(
            f"unknown label {label!r}; the classes in {self.file or 'the training data'} are "
            f"{some(self.names, 10)}. Correct the label or add the class."
        )

    @cached_property
    def _indices(self) -> dict[str | int, int]:
        return {key: i for spell in (_plain, str) for i, key in enumerate(map(spell, self.names))}


def _plain(label: str) -> str | int:
    number = whole_number(label)
    return unicodedata.normalize("NFKC", label).casefold() if number is None else number


def interpret_masks(
    classes: Classes,
    pixel_counts: np.ndarray,
    mask_values: Mapping[str, np.ndarray],
    problems: Problems,
) -> tuple[Classes, MaskDecoder]:
    """The classes and the decoder for masks that hold these values.

    It takes all masks to tell: 255 is the ignore index among class indices, but it is the
    foreground of a black and white mask.
    """
    table, notes = _value_table(pixel_counts, len(classes.names))
    used = table[np.flatnonzero(pixel_counts)]
    count = max(2, int(used[used != IGNORE_INDEX].max(initial=0)) + 1)
    if not classes.names:
        classes = replace(classes, names=tuple(f"class_{i}" for i in range(count)))
    decoder = partial(_decode, classes.palette, table)
    enough = len(classes.palette) >= len(classes.names)
    classes = replace(classes, palette=classes.palette[: len(classes.names)] if enough else ())
    for where, values in mask_values.items():
        wrong = values[(table[values] >= len(classes.names)) & (table[values] != IGNORE_INDEX)]
        if wrong.size:
            problems.add(
                where,
                f"the mask holds class {some(wrong)}, but {classes.file} names only 0 to "
                f"{len(classes.names) - 1}. List every class, the background too; "
                f"{IGNORE_INDEX} marks pixels to ignore.",
            )
    if pixel_counts[IGNORE_INDEX] and table[IGNORE_INDEX] == IGNORE_INDEX:
        notes.append(f"Mask pixels with the value {IGNORE_INDEX} are ignored.")
    return replace(classes, notes=(*classes.notes, *notes)), decoder


def _value_table(pixel_counts: np.ndarray, class_count: int) -> tuple[np.ndarray, list[str]]:
    """The class of each stored value, and a note unless that is the value itself."""
    table = np.arange(256, dtype=np.uint8)
    values = np.flatnonzero(pixel_counts)
    if len(values) < 2 or values[values != IGNORE_INDEX].max() in range(1, class_count):
        return table, []
    if np.diff(values).min() >= SHADE_GAP and class_count in (0, len(values)):
        table[values] = np.arange(len(values))
        return table, [
            f"Mask values {some(values, 16)} are read as classes 0 to {len(values) - 1}."
        ]
    # Soft edges hold many shades, all of them rare beside pure black and white.
    shades = pixel_counts[1:255]
    soft = len(values) > SHADE_GAP and shades[127:].any() and shades.max() < pixel_counts[255]
    if soft and class_count in (0, 2) and shades.sum() < pixel_counts[[0, 255]].sum():
        note = "The masks are black and white with soft edges; values from 128 up are class 1."
        return (table >= 128).astype(np.uint8), [note]
    return table, []


def _decode(palette: tuple[Colour, ...], table: np.ndarray, data: bytes) -> np.ndarray:
    return table[decode_class_mask(data, palette)]
