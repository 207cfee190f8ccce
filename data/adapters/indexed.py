"""Samples from anything with a length and items, such as a list or a PyTorch data set."""

from __future__ import annotations

from typing import Any

import numpy as np

from towers.data.adapters.arrays import as_arrays, checksum, take_labels
from towers.data.source import NO_LABEL, Sample, Source
from towers.errors import UserError

_READ_TWICE = 16  # Samples, to tell whether reading is random.


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4


class IndexedSource(Source):
    """Reads every item once at the start, for its label."""

    def __init__(self, items: Any) -> None:
        if not len(items):
            raise UserError("The data has no samples.")
        self._items, self.notes = items, list[str]()
        shape = np.shape(as_arrays(items[0]).get("image", ()))
        self._channels_first = has_channels_first(shape)
        if self._channels_first:
            self.notes.append(f"Images of shape {shape} are taken to have their channels first.")
        labels, self._keys = [], []
        for index in range(len(items)):
            sample, label = self._read(index)
            labels.append(NO_LABEL if label is None else int(label[0]))
            self._keys.append(checksum(sample))
        super().__init__(labels)
        again = (checksum(self.get(index)) for index in range(min(len(self), _READ_TWICE)))
        if any(first != second for first, second in zip(self._keys, again, strict=False)):
            self._keys = [""] * len(self)
            self.notes.append(
                "The data is random by itself, so no two runs are alike. For the same result on "
                "any towers and after resuming, give its transforms to the stage's augment."
            )

    def get(self, index: int) -> Sample:
        return self._read(index)[0]

    def content_key(self, index: int) -> str:
        return self._keys[index]

    def _read(self, index: int) -> tuple[Sample, np.ndarray | None]:
        sample = as_arrays(self._items[index])
        size = sample["image"].shape[1:] if self._channels_first else None
        for name, values in sample.items():
            if values.ndim == 3 and values.shape[1:] == size:
                is_plane = name == "mask" and len(values) == 1
                sample[name] = values[0] if is_plane else np.moveaxis(values, 0, 2)
        if "image" in sample:
            sample["image"] = np.atleast_3d(sample["image"])
        return sample, take_labels(sample)
