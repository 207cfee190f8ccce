"""Finds what lies on two sides of a split that the data or a folds file gives."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from towers.data.io.problems import some
from towers.data.source import Dataset, Source


def image_keys(source: Source) -> list[str]:
    return [source.content_key(index).partition(":")[0] for index in range(len(source))]


def families_of(source: Source) -> list[str]:
    """For each sample, the first image that is a copy of it or shows its part. Empty if none is."""
    return [source.known(index).original for index in range(len(source))]


def related(source: Source, *others: Source | None) -> np.ndarray:
    """Whether each sample has one of its family among the others."""
    families = {family for other in others if other for family in families_of(other)} - {""}
    return np.array([family in families for family in families_of(source)], bool)


def on_leaks(dataset: Dataset) -> list[str]:
    splits, notes = dataset.splits, []
    for split, earlier in (("val", ["train"]), ("test", ["train", "val"])):
        if split in splits and (found := related(splits[split], *map(splits.get, earlier))).any():
            names = some((splits[split].names[index] for index in np.flatnonzero(found)), 3)
            notes.append(
                f"{found.sum()} of {len(found)} {split} images are identical to one in "
                f"{' or '.join(earlier)}, nearly so, or of the same part, and are left out of the "
                f"figures: {names}."
            )
    return notes or _on_shared(dataset)


def _on_shared(dataset: Dataset) -> list[str]:
    """For data whose families are not known."""
    splits, notes = dataset.splits, []
    names = {s: dict(zip(image_keys(one), one.names, strict=True)) for s, one in splits.items()}
    for first, second in combinations(splits, 2):
        shared = (names[first].keys() & names[second].keys()) - {""}
        if copies := sorted(f"{names[first][key]} = {names[second][key]}" for key in shared):
            notes.append(f"Identical images are in both {first} and {second}: {some(copies, 2)}.")
        one, other = splits[first], splits[second]
        if one.groups != one.names and (groups := sorted(set(one.groups) & set(other.groups))):
            notes.append(f"The data puts groups in both {first} and {second}: {some(groups)}.")
    return notes
