"""Samples that are in memory already."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from towers.data.source import NO_LABEL, Sample, Source
from towers.errors import UserError


class ArraySource(Source):
    """Arrays with one row a sample. Images may be [N, H, W] or [N, H, W, C]."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], labels: Sequence[int] | np.ndarray | None = None
    ) -> None:
        self._arrays = {name: np.asarray(values) for name, values in arrays.items()}
        lengths = {name: len(values) for name, values in self._arrays.items()}
        if labels is not None:
            lengths["label"] = len(labels)
        if len(set(lengths.values())) != 1 or not max(lengths.values()):
            raise UserError(f"The arrays must have one row a sample, but have {lengths} rows.")
        if "image" in self._arrays and self._arrays["image"].ndim == 3:
            self._arrays["image"] = self._arrays["image"][..., None]
        super().__init__(np.full(max(lengths.values()), NO_LABEL) if labels is None else labels)

    def get(self, index: int) -> Sample:
        return {name: values[index, ...] for name, values in self._arrays.items()}

    def content_key(self, index: int) -> str:
        return checksum(self.get(index))


def checksum(sample: Sample) -> str:
    content = b"".join(values.tobytes() for values in sample.values())
    return f"{zlib.crc32(content):08x}{zlib.adler32(content):08x}"


def as_arrays(data: Any, sample_axes: int = 0) -> Sample:
    """Names a pair or a dictionary: one sample, or with `sample_axes` of 1, a row for each."""
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    if is_pair and isinstance(data[0], Mapping):
        data = {
            **data[0],
            **(data[1] if isinstance(data[1], Mapping) else _target(data[1], sample_axes)),
        }
    elif is_pair:
        inputs = _array("inputs", data[0])
        name = "image" if inputs.ndim >= 2 + sample_axes else "features"
        data = {name: inputs, **_target(data[1], sample_axes)}
    elif not isinstance(data, Mapping):
        if isinstance(data, tuple) or not hasattr(data, "__array__"):
            raise UserError(
                f"A sample must be (input, target) or a dictionary of arrays, not {data!r:.80}."
            )
        data = {"image" if np.ndim(data) >= 2 else "features": data}
    if reserved := {"key", "real", "index", "view"} & set(data):
        raise UserError(f"The array name {reserved.pop()!r} is reserved. Rename that array.")
    return {name: _array(name, values) for name, values in data.items()}


def take_labels(arrays: Sample, sample_axes: int = 0) -> np.ndarray | None:
    """Removes and returns class labels. Anything else, such as a regression target, stays."""
    if (labels := arrays.get("label")) is None:
        return None
    if labels.dtype.kind not in "iubf":
        raise UserError(f"Labels must be class indices or numbers, not {labels.dtype}.")
    is_class = labels.dtype.kind != "f" and labels.shape[sample_axes:] in ((), (1,))
    return arrays.pop("label").ravel() if is_class else None


def _target(values: Any, sample_axes: int) -> Sample:
    targets = _array("targets", values)
    return {"mask" if targets.ndim >= 2 + sample_axes else "label": targets}


def _array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Mapping):
        raise UserError(f"The {name} are a dictionary. Give all arrays in one flat dictionary.")
    try:
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise UserError(f"The rows of {name!r} differ in length. Pad them to one length.") from None
