"""Hides all but a few defects' masks, to measure what drawing more of them is worth."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from towers.data.feeding.sampler import mix
from towers.data.source import Dataset, Sample, Source, Subset
from towers.errors import UserError


class _FewMasks(Subset):
    def __init__(self, source: Source, hidden: np.ndarray) -> None:
        super().__init__(source, np.arange(len(source)))
        self._hidden = set(hidden.tolist())

    def get(self, index: int) -> Sample:
        sample = super().get(index)
        return {k: v for k, v in sample.items() if k != "mask" or index not in self._hidden}

    def lacks_mask(self, index: int) -> bool:
        return index in self._hidden or super().lacks_mask(index)


def with_few_masks(dataset: Dataset, count: int, seed: int) -> Dataset:
    """Only `count` training defects, chosen by the seed, keep their masks."""
    train = dataset.train
    defects = np.flatnonzero(train.labels == 1).tolist()
    masked = np.array([i for i in defects if not train.lacks_mask(i) and "mask" in train.get(i)])
    if not len(masked):
        raise UserError("--max_masks needs defects with masks, and the training data has none.")
    hidden = masked[np.argsort(mix(np.array([seed]), masked))][count:]
    note = f"Training sees the masks of {len(masked) - len(hidden)} of its {len(defects)} defects."
    return replace(dataset, train=_FewMasks(train, hidden), notes=(*dataset.notes, note))
