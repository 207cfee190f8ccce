"""Samples that are in memory already."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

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
        content = b"".join(values.tobytes() for values in self.get(index).values())
        return f"{zlib.crc32(content):08x}{zlib.adler32(content):08x}"
