"""Whether two readings of one folder give the same data."""

from __future__ import annotations

import numpy as np

from towers.data.io.problems import some
from towers.data.source import Dataset

_SAME_MASKS = 0.9  # The IoU from which two readings agree on an image.


def difference_of(one: Dataset, other: Dataset) -> str:
    """The first one that is found, as a sentence. Empty if there is none."""
    first, second = (
        {
            name: (split, data.class_names[label] if label >= 0 else "", source, index)
            for split, source in data.splits.items()
            for index, (name, label) in enumerate(zip(source.names, source.labels, strict=True))
        }
        for data in (one, other)
    )
    if lone := sorted(first.keys() ^ second.keys()):
        return f"Only one of them lists {some(lone, 2)}."
    for name, (split, label, source, index) in first.items():
        if (split, label) != second[name][:2]:
            return f"They give {name} different labels or splits."
        rival, place = second[name][2:]
        if label == "good" or not (source.known(index).has_mask or rival.known(place).has_mask):
            continue
        mine, theirs = source.get(index).get("mask"), rival.get(place).get("mask")
        if mine is None or theirs is None:
            return f"Only one of them gives {name} a mask."
        marked = (mine > 0) | (theirs > 0)
        if np.sum((mine == theirs) & marked) < _SAME_MASKS * marked.sum():
            return f"They give {name} different masks."
    is_alike = (one.class_names, one.kind_names) == (other.class_names, other.kind_names)
    return "" if is_alike else "They name different classes."
