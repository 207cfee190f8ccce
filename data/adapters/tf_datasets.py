"""A `tf.data.Dataset` of single samples: kept in memory where it can be, and else streamed."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.adapters.arrays import as_arrays, checksum, take_labels
from towers.data.adapters.indexed import IndexedSource
from towers.errors import UserError
from towers.internals.tensorflow_names import steps_of

# Past either, a data set is streamed. One of unknown length may never end.
_MOST_BYTES, _MOST_OF_UNKNOWN_LENGTH = 4 << 30, 200_000
_HEAD = 1000  # Of an endless stream, the samples that tell its classes and sizes.


class Stream(IndexedSource):
    """Its samples are only the stream's head. Training takes what comes, from `reader`."""

    is_stream = True

    def __init__(self, dataset: tf.data.Dataset, head: list[Any], is_whole: bool) -> None:
        super().__init__(head)
        self.is_whole, self._dataset = is_whole, dataset.repeat()
        self.notes.append(
            "The tf.data.Dataset is random, endless or too large to keep, so training takes its "
            "samples as they come. A run is repeatable only if they come alike each time."
        )

    def reader(self, batch_size: int) -> StreamReader:
        return StreamReader(self._dataset, batch_size)


class StreamReader:
    """Gives each step's elements once. Its first call may ask for any step, as on resuming."""

    def __init__(self, dataset: tf.data.Dataset, batch_size: int) -> None:
        self._dataset, self._size, self._lock = dataset, batch_size, threading.Lock()
        self._batches: Iterator[tuple[int, list[Any]]] | None = None
        self._ahead: dict[int, list[Any]] = {}  # Threads ask for the steps a little out of order.

    def __call__(self, step: int) -> list[Any]:
        with self._lock:
            if self._batches is None:
                elements = self._dataset.skip(step * self._size).as_numpy_iterator()
                steps = itertools.count(step)
                self._batches = ((n, list(itertools.islice(elements, self._size))) for n in steps)
            while step not in self._ahead:
                self._ahead.update([next(self._batches)])
            return self._ahead.pop(step)


def source_of_dataset(dataset: tf.data.Dataset, may_be_endless: bool) -> IndexedSource:
    _refuse_batches(dataset)
    length = int(dataset.cardinality())
    elements = None if length == tf.data.INFINITE_CARDINALITY else _read_whole(dataset, length)
    if elements is None and not may_be_endless:
        raise UserError(
            f"This tf.data.Dataset does not end within {_MOST_BYTES >> 30} GB, so it can only be "
            "trained on. To validate, evaluate or predict, give it a .take(N)."
        )
    if elements is None:
        return Stream(dataset, list(dataset.take(_HEAD).as_numpy_iterator()), is_whole=False)
    if may_be_endless:
        first, second = (list(map(_key, each)) for each in (elements, dataset.as_numpy_iterator()))
        if sorted(first) != sorted(second):
            return Stream(dataset, elements, is_whole=True)
        if first != second:  # Only shuffled, which the sampler does again in its own way.
            elements = [elements[index] for index in np.argsort(first)]
    return IndexedSource(elements)


def _read_whole(dataset: tf.data.Dataset, length: int) -> list[Any] | None:
    elements, size = [], 0
    for element in dataset.as_numpy_iterator():
        elements.append(element)
        size += sum(np.asarray(part).nbytes for part in tf.nest.flatten(element))
        if size > _MOST_BYTES or (length < 0 and len(elements) > _MOST_OF_UNKNOWN_LENGTH):
            return None
    return elements


def _key(element: Any) -> str:
    sample = as_arrays(element)
    return f"{take_labels(sample)}{checksum(sample)}"


def _refuse_batches(dataset: tf.data.Dataset) -> None:
    """By its steps, since shapes alone cannot tell a batch of vectors from a grey image."""
    kinds = [kind for step in steps_of(dataset) if "batch" in (kind := type(step).__name__.lower())]
    shapes = [spec.shape for spec in tf.nest.flatten(dataset.element_spec)]
    has_rows = all(shape.rank != 0 for shape in shapes)
    has_photos = any(shape.rank == 4 and shape[0] is None for shape in shapes)
    if has_rows and (has_photos or (kinds and "unbatch" not in kinds[0])):
        raise UserError(
            "This tf.data.Dataset is batched, but its elements must be single samples, since each "
            "stage cuts its own batches. Leave out .batch(), or add .unbatch()."
        )
