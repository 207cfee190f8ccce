"""Finds the split of a run that stores none, as those of versions 1 and 2 do not.

Today's readers give the samples. The run's fingerprint tells which way of dividing them is its own,
so no wrong one is ever taken.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np

from towers.data.layouts.folders import folder_of
from towers.data.source import Dataset, Source, Subset
from towers.data.splits.drawing import fingerprint
from towers.data.splits.leaks import image_keys
from towers.data.splits.pooling import pooled
from towers.errors import UserError

# Completes a data set's splits. It is told whether the run's `folds` apply, and if it `evens`.
Draw = Callable[..., Dataset]


def find_split(dataset: Dataset, draw: Draw, wanted: str, seen: Collection[str]) -> Dataset | None:
    """`wanted` is the run's fingerprint, and `seen` are the checksums of what training saw."""
    for (given, folds), evens in itertools.product(_readings(dataset, seen), (False, True)):
        with contextlib.suppress(UserError):  # It could not have been trained on.
            if fingerprint(found := draw(given, folds=folds, evens=evens)) == wanted:
                return found
    return None


def _readings(dataset: Dataset, seen: Collection[str]) -> Iterator[tuple[Dataset, bool]]:
    """Yields the ways in which the data may have been read, and whether folds still apply."""
    yield dataset, True
    if dataset.findings is None:
        return
    whole = pooled(dataset)
    by_name = Subset(whole, sorted(range(len(whole)), key=whole.names.__getitem__))
    for source in (each for order in (whole, by_name) for each in _relabelled(order)):
        is_seen = np.array([key in seen for key in image_keys(source)])
        train, test = (Subset(source, np.flatnonzero(side)) for side in (is_seen, ~is_seen))
        yield replace(dataset, train=train, val=None, test=test), False


def _relabelled(source: Source) -> Iterator[Source]:
    """Every folder of a part was a group, even where today that would leave a split one class."""
    yield source
    grouped = Subset(source, range(len(source)))
    grouped.groups = [folder_of(name) or name for name in source.names]
    yield grouped
