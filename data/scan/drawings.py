"""Settles what shapes leave open: which lies on top, and which way up they were drawn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum

import numpy as np

from towers.data.io.images import Header
from towers.data.io.shapes import FORMS, Drawing, Patch, Size
from towers.data.source import IGNORE_INDEX
from towers.errors import UserError

_SLACK = 2  # Pixels by which tools let a shape pass the edge.


class Drawn(Enum):
    """On which pixels of an image that EXIF turns, where its file states the stored size."""

    STORED, UPRIGHT, EITHER = range(3)


def way_up(drawing: Drawing, header: Header) -> Drawn | None:
    """Some tools show such an image upright, and still state the size that it is stored in."""
    if header.shape == header.stored_shape or drawing.size != header.stored_shape:
        return None
    if not all(shape.is_in_pixels for shape in drawing.shapes):
        return Drawn.STORED  # A mask has its size built in.
    if not drawing.shapes:
        return None
    farthest = (
        np.max([shape.numbers.max(axis=0) for shape in drawing.shapes], axis=0)[::-1] - _SLACK
    )
    fits_stored, fits_upright = ((farthest <= s).all() for s in (header.stored_shape, header.shape))
    return (
        Drawn.EITHER
        if fits_stored == fits_upright
        else Drawn.STORED
        if fits_stored
        else Drawn.UPRIGHT
    )


def settled(
    drawing: Drawing, size: Size, values: Mapping[str, int], kind: str
) -> tuple[Drawing, np.ndarray]:
    """With its mask. Where a shape would hide most of another, the smaller ones go on top."""
    patches = [_cropped(FORMS[shape.form](shape.numbers, size), size) for shape in drawing.shapes]
    areas = [np.count_nonzero(inside) for _, inside in patches]
    own = [values[shape.name] for shape in drawing.shapes]
    for shape, area, value in zip(drawing.shapes, areas, own, strict=True):
        if value and not area and (shape.is_outline or not any(areas)):
            raise UserError(f"its shapes lie outside it, as one {shape.name} does. Correct them.")

    def painted(order: list[int]) -> np.ndarray:
        mask = np.zeros(size, np.uint8)
        for number in order:
            mask[patches[number][0]][patches[number][1]] = own[number]
        return mask

    def shown(number: int, mask: np.ndarray) -> float:
        window, inside = patches[number]
        return np.count_nonzero(mask[window][inside] == own[number]) / areas[number]

    order = list(range(len(patches)))
    mask = painted(order)
    marks = [n for n in order if areas[n] and own[n] not in (0, IGNORE_INDEX)]
    if len(set(own)) < 2 or all(shown(number, mask) >= 0.5 for number in marks):
        return drawing, mask
    order.sort(key=lambda number: -areas[number])
    mask = painted(order)
    for number in (number for number in marks if not shown(number, mask)):
        window, inside = patches[number]
        if (
            kind != "defect"
            or not np.isin(mask[window][inside], (0, IGNORE_INDEX), invert=True).any()
        ):
            raise UserError(
                f"its shape of the class {drawing.shapes[number].name} lies wholly under one of "
                "another class. Remove one of them."
            )
    return replace(drawing, shapes=[drawing.shapes[number] for number in order]), mask


def _cropped(patch: Patch, size: Size) -> Patch:
    """As a window with an array of its own, so that many shapes of a large image fit in memory."""
    window, inside = patch
    if inside is ...:
        return window, np.broadcast_to(True, size)[window]
    if window is not ...:
        return patch
    rows, columns = (np.flatnonzero(inside.any(axis=axis)) for axis in (1, 0))
    window = (
        np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if len(rows) else np.s_[:0, :0]
    )
    return window, inside[window].copy()
