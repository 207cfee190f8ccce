"""Turns a source's samples into rows of one shape, and keeps as many as a budget allows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from towers.data.source import Sample, Source
from towers.errors import UnreadableSample, UserError


class Loader:
    """`prepare` resizes a sample. Safe on many threads: a race only writes the same row twice."""

    def __init__(
        self, source: Source, prepare: Callable[[Sample], Sample], cache_bytes: float = 0
    ) -> None:
        self.source, self._prepare = source, prepare
        self.example = self._read(0)
        row_bytes = sum(value.nbytes for value in self.example.values())
        capacity = min(len(source), int(cache_bytes // row_bytes))
        self._cache = self._empty(capacity)  # Takes up memory only as its rows are written.
        self._cached = np.zeros(len(source), bool)
        self._capacity = capacity

    def take(self, indices: np.ndarray) -> Sample:
        """New arrays with one row an index."""
        cached = self._cached[indices]
        if cached.all():
            return {name: rows[indices] for name, rows in self._cache.items()}
        batch = self._empty(len(indices))
        for name, rows in self._cache.items():
            batch[name][cached] = rows[indices[cached]]
        for index in np.unique(indices[~cached]):
            sample = self._read(index) if index else self.example
            self._check_like_first(sample, index)
            for name, value in sample.items():
                batch[name][indices == index] = value
                if index < self._capacity:
                    self._cache[name][index, ...] = value
            self._cached[index] = index < self._capacity
        return batch

    def on(self, source: Source) -> Loader:
        """For other samples, which must have the same arrays."""
        other = Loader(source, self._prepare)
        self._check_like_first(other.example, 0)
        return other

    def _read(self, index: int) -> Sample:
        try:
            sample = {"label": self.source.labels[index], **self.source.get(int(index))}
        except (UserError, OSError) as error:
            raise UnreadableSample(str(error)) from error
        return {name: _array(value) for name, value in self._prepare(sample).items()}

    def _empty(self, rows: int) -> Sample:
        return {name: np.empty((rows, *v.shape), v.dtype) for name, v in self.example.items()}

    def _check_like_first(self, sample: Sample, index: int) -> None:
        found, first = (
            {name: f"{value.dtype}{list(value.shape)}" for name, value in arrays.items()}
            for arrays in (sample, self.example)
        )
        if found != first:
            raise UserError(
                f"Sample {self.source.names[index]} has the arrays {found}, but the first sample "
                f"has {first}. Only the image, and what has its size, is resized. Pad the others "
                "to one length."
            )


def _array(value: object) -> np.ndarray:
    """Text becomes UTF-8 bytes of any length, as TensorFlow's strings are."""
    array = np.asarray(value)
    if array.dtype.kind == "U":
        array = np.asarray(np.char.encode(array, "utf-8"))
    return array.astype(object) if array.dtype.kind == "S" else array
