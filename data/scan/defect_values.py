"""What the values in defect masks mean: one defect, several kinds, or pixels to ignore.

It takes all masks to tell. A *code* is a pixel's grey value, its palette index or its colour.
*Marks* are what a mask is read as: 0 for background, k + 1 for kind k, and the two values below.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from towers.data.io.images import opened, upright
from towers.data.io.masks import LARGEST_INDEX, VOID_COLOUR, decode_defect_mask
from towers.data.scan.classes import Classes, is_background
from towers.data.source import IGNORE_INDEX

ANY_KIND = 254  # A defect whose kind the mask does not tell.

_COLOURED = 1 << 24  # Sets the codes of colours apart from those of grey values.
_MOST_CODES = 254


@dataclass(frozen=True)
class Codes:
    """Of one mask. `areas` is None where its values are too many or too blurred to mean more."""

    areas: dict[int, int] | None
    solid: frozenset[int] = frozenset()  # Those that are more than the soft edge of another.
    pixels: int = 1
    marked: int = 0  # The pixels that are defects when the mask is read on its own.


@dataclass(frozen=True)
class DefectValues:
    """With an empty table, every mask is read on its own, as defect or background."""

    table: Mapping[int, int] = field(default_factory=dict)
    kind_names: tuple[str, ...] = ()
    by_index: bool = False  # Whether a palette's indices count, and not its colours.
    is_named: bool = False  # Whether a class list names the kinds.

    @property
    def ignores(self) -> bool:
        return IGNORE_INDEX in self.table.values()

    def marks(self, data: bytes) -> np.ndarray:
        if not self.table:
            return decode_defect_mask(data) * np.uint8(ANY_KIND)
        codes = _codes(data, self.by_index)
        marks = np.zeros(codes.shape, np.uint8)
        found, places = np.unique(codes[codes != 0], return_inverse=True)
        marks[codes != 0] = np.array([self.table.get(c, ANY_KIND) for c in found.tolist()])[places]
        return marks


def survey_codes(data: bytes, defects: np.ndarray, classes: Classes) -> Codes:
    """`defects` is the mask as it is read on its own."""
    codes = _survey(data, defects, classes)
    return replace(codes, pixels=defects.size, marked=int(np.count_nonzero(defects)))


def _survey(data: bytes, defects: np.ndarray, classes: Classes) -> Codes:
    if not defects.any():
        return Codes({})
    if data.startswith(b"\xff\xd8"):
        return Codes(None)
    codes = _codes(data, _by_index(classes))
    found, areas = np.unique(codes[codes != 0], return_counts=True)
    if len(found) > _MOST_CODES or not codes[defects > 0].all():
        return Codes(None)
    solid = np.unique(codes[defects > 0]) if len(found) > 1 else found
    return Codes(dict(zip(found.tolist(), areas.tolist(), strict=True)), frozenset(solid.tolist()))


def interpret_codes(surveys: Sequence[Codes], classes: Classes) -> DefectValues:
    if any(one.areas is None for one in surveys):
        return DefectValues()
    each = [set(one.areas or ()) for one in surveys]
    codes, by_index = set().union(*each), _by_index(classes)
    last = max(LARGEST_INDEX, len(classes.names))
    indices = {code for code in codes if 0 < code <= last}
    table = {code: IGNORE_INDEX for code in codes if code == _code(VOID_COLOUR)}
    listed = _listed(classes, codes)
    beside = any(IGNORE_INDEX in one and one & indices for one in each)
    if classes.ignores or (beside and codes - indices - set(table) == {IGNORE_INDEX}):
        table |= dict.fromkeys(codes & {IGNORE_INDEX}, IGNORE_INDEX)
    codes -= set(table)
    if codes and listed and (classes.ignores or codes <= set(listed)):
        names = [name for name in classes.names if name and not is_background(name)]
        names = [name for name in names if name in {listed.get(code) for code in codes}]
        table |= {code: 0 for code in codes if code in listed}
        table |= {code: names.index(n) + 1 for code, n in listed.items() if n in names}
        table |= dict.fromkeys(codes - set(table), ANY_KIND)
        return DefectValues(table, tuple(names), by_index, is_named=True)
    solid = indices.union(*(one.solid for one in surveys))
    if not codes <= solid or len(codes) > LARGEST_INDEX:  # Soft edges.
        return DefectValues()
    if len(codes) < 2 or codes <= {1, 255, 65535}:  # One defect, as different tools save it.
        return DefectValues(table and table | dict.fromkeys(codes, ANY_KIND), by_index=by_index)
    ordered = sorted(codes)
    table |= {code: kind + 1 for kind, code in enumerate(ordered)}
    names = [f"#{c - _COLOURED:06x}" if c >= _COLOURED else f"value_{c}" for c in ordered]
    return DefectValues(table, tuple(names), by_index)


def _listed(classes: Classes, codes: set[int]) -> dict[int, str]:
    """The class that each code has in the class list. Without a background, it counts from 1."""
    if classes.palette and any(code >= _COLOURED for code in codes):
        return dict(zip(map(_code, classes.palette), classes.names, strict=True))
    if any(map(is_background, classes.names[1:])):  # It lists verdicts, or is sorted by name.
        return {}
    has_background = any(map(is_background, classes.names[:1])) or len(classes.names) not in codes
    return dict(enumerate(classes.names, 0 if has_background else 1))


def _by_index(classes: Classes) -> bool:
    return bool(classes.names) and not classes.palette


def _code(colour: Sequence[int]) -> int:
    return int(_colour_codes(np.array(colour)))


def _colour_codes(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, _COLOURED | red << 16 | green << 8 | blue)


def _codes(data: bytes, by_index: bool) -> np.ndarray:
    with opened(data) as (image, header):
        return upright(_stored_codes(image, by_index), header.orientation)


def _stored_codes(image: Image.Image, by_index: bool) -> np.ndarray:
    if image.mode == "P" and "transparency" not in image.info:
        colours = np.zeros((256, 3), np.uint8)
        given = np.reshape(image.getpalette() or [], (-1, 3))
        colours[: len(given)] = given
        used = np.flatnonzero(image.histogram())
        has_black = np.sum(~colours[used].any(axis=1)) == 1
        if not has_black or (by_index and not colours[0].any()):
            return np.asarray(image)
        return _colour_codes(colours)[np.asarray(image)]
    if image.mode != "P" and len(image.getbands()) == 1:
        values = np.asarray(image)
        return (
            np.ceil(values).astype(np.int32) if values.dtype.kind == "f" else values * np.uint8(1)
        )
    pixels = np.asarray(image.convert("RGBA"))
    return _colour_codes(pixels) * (pixels[..., 3] > 0)
