"""Numbers the parts of a training split, so that a model can judge each as if it were new.

A *part* is all pictures that must stay together. The numbers run through each class and kind in
turn, so their remainders make stratified folds.
"""

from __future__ import annotations

import numpy as np

from towers.data.source import Dataset, Pool, Sample, Source, Subset
from towers.data.splits.drawing import stratified_units
from towers.data.splits.leaks import related

PART = "part_number"  # From 1, in a batch.
NEW_PART = 0  # Training has not seen it, or cannot do without it.


class Numbered(Subset):
    def __init__(self, source: Source, seed: int, validates: bool = True) -> None:
        super().__init__(source, range(len(source)))
        self.validates = validates  # Not if some layer learns from every part.
        self.parts, labels = np.zeros(len(source), np.int64), source.labels
        strata = stratified_units(source, f"parts {seed}")
        units = [unit for key in sorted(strata, reverse=True) for unit in strata[key]]
        self.has_one_good_part = sum((labels[unit] == 0).any() for unit in units) == 1
        if self.has_one_good_part:  # Its single pictures give a low threshold: the safe side.
            units = [defects for unit in units if (defects := [i for i in unit if labels[i]])]
            units += [[index] for index in np.flatnonzero(labels == 0).tolist()]
        for number, unit in enumerate(units, 1):
            self.parts[unit] = number
        if len(np.unique(self.parts[labels > 0])) == 1:
            self.parts[labels > 0] = NEW_PART

    def get(self, index: int) -> Sample:
        return {**super().get(index), PART: self.parts[index, ...]}


def for_validation(dataset: Dataset) -> Source | None:
    """The validation split without what training saw, and the training parts that are held out."""
    train, val = dataset.train, dataset.splits.get("val")
    parts = train.parts if isinstance(train, Numbered) and train.validates else np.zeros(0)
    places = [(train, index) for index in np.flatnonzero(parts).tolist()]
    if val:
        places += [(val, index) for index in np.flatnonzero(~related(val, train)).tolist()]
    if not places:
        return None
    names, groups = zip(*((one.names[i], one.groups[i]) for one, i in places), strict=True)
    return Pool(places, names, groups)
