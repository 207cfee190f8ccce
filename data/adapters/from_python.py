"""Makes a source of data that a program hands over, in whichever form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.adapters.arrays import ArraySource, as_arrays, take_labels
from towers.data.adapters.indexed import IndexedSource
from towers.data.adapters.tf_datasets import source_of_dataset
from towers.data.source import Source
from towers.errors import UserError


def as_source(data: Any, may_be_endless: bool = False) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, tf.data.Dataset):
        return source_of_dataset(data, may_be_endless)
    is_pair = isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[1], Mapping)
    if is_pair or isinstance(data, Mapping):
        arrays = as_arrays(data, sample_axes=1)
        labels = take_labels(arrays, sample_axes=1)
        return ArraySource(arrays, labels)
    is_indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if is_indexable and not isinstance(data, np.ndarray | str):
        return IndexedSource(data)
    raise UserError(
        "Data must be a path, (inputs, labels), a dictionary of arrays, something with a length "
        "whose items are samples, a tf.data.Dataset, a towers.Source or a towers.Dataset, not "
        f"{type(data).__name__}. Of a PyTorch DataLoader, pass its .dataset."
    )
