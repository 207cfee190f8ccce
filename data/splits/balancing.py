"""Mends a drawn split, so that both its sides have every class that the data can spare."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from towers.data.io.problems import some
from towers.data.source import NO_LABEL, Source
from towers.errors import UserError

_PLENTY = 10  # A split that lacks a class with this many different images is refused.


def balanced(
    source: Source,
    held: np.ndarray,
    units: Sequence[list[int]],
    reserve: int,
    class_names: Sequence[str],
) -> np.ndarray:
    """`held`, after moving whole units. The rest keeps `reserve` units of a class, if it can."""
    classes = [
        {c for i in unit for c in (int(source.labels[i]), *source.known(i).classes)} - {NO_LABEL}
        for unit in units
    ]
    holders = defaultdict(list)
    for number in sorted(range(len(units)), key=lambda number: len(units[number])):
        for index in classes[number]:
            holders[index].append(number)
    is_held = [bool(held[unit[0]]) for unit in units]
    counts = {side: Counter[int]() for side in (False, True)}
    for side, own in zip(is_held, classes, strict=True):
        counts[side].update(own)
    # One unit stays for training. The next goes to this split, and then come the later ones.
    least = {
        False: {index: max(1, min(reserve, len(own) - 1)) for index, own in holders.items()},
        True: {index: int(len(own) > 1) for index, own in holders.items()},
    }

    def move(number: int) -> None:
        counts[is_held[number]].subtract(classes[number])
        is_held[number] = not is_held[number]
        counts[is_held[number]].update(classes[number])

    for side in (False, True):
        for index in sorted(holders, key=lambda index: (len(holders[index]), index)):
            while counts[side][index] < least[side][index]:
                others = [number for number in holders[index] if is_held[number] != side]
                spare = (
                    number
                    for number in others
                    if all(counts[not side][c] > least[not side][c] for c in classes[number])
                )
                is_untrained = not side and not counts[side][index]
                if (number := next(spare, others[0] if is_untrained else -1)) < 0:
                    break
                move(number)
    held = np.zeros(len(source), bool)
    for unit, side in zip(units, is_held, strict=True):
        held[unit] = side
    _refuse_lacking(source, held, class_names)
    return held


def _refuse_lacking(source: Source, held: np.ndarray, class_names: Sequence[str]) -> None:
    lacking = set(source.labels.tolist()) - set(source.labels[held].tolist()) - {NO_LABEL}
    for index in sorted(lacking) if held.any() else ():
        members = np.flatnonzero(source.labels == index).tolist()
        images = {source.content_key(i).partition(":")[0] or i for i in members}
        if len(images) >= _PLENTY:
            name = class_names[index] if index < len(class_names) else index
            raise UserError(
                f"The {len(members)} samples of class {name!r} that are left to split lie in the "
                f"groups {some(sorted({source.groups[i] for i in members}))}, so a split would "
                "have none. Make the groups smaller, give the splits yourself in a split column, "
                "or do without validation: --val_fraction 0."
            )
