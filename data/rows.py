"""Arrays by name, each with one row a sample."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Rows = dict[str, np.ndarray]


def rows_of(arrays: Mapping[str, Any], rows: np.ndarray | slice | int | None) -> Rows:
    return {name: values[rows] for name, values in arrays.items()}


def stacked(samples: Sequence[Mapping[str, np.ndarray]]) -> Rows:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def concatenated(batches: Iterable[Mapping[str, np.ndarray]]) -> Rows:
    """A batch without arrays, as from a host that had no sample, adds nothing."""
    parts = [batch for batch in batches if batch] or [{}]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
