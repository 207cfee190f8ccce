"""Keeps what `context.frozen` has computed for each picture, across the graphs of a command."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_MOST = float(np.finfo(np.float16).max)


class Cropped(NamedTuple):
    """A map without the blank rows and columns around it, which a small picture leaves.

    It is rounded to float16, also when there is no room to keep it, so the room changes no result.
    """

    top: int
    left: int
    values: np.ndarray

    @staticmethod
    def of(whole: np.ndarray) -> Cropped:
        filled = np.asarray(whole.any(axis=2))
        rows, columns = (np.flatnonzero(filled.any(axis=axis)).tolist() or [0] for axis in (1, 0))
        inner = whole[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return Cropped(rows[0], columns[0], inner.clip(-_MOST, _MOST).astype(np.float16))


def joined(maps: Sequence[Cropped], like: tf.Tensor) -> np.ndarray:
    batch = np.zeros([len(maps), *like.shape[1:]], like.dtype.as_numpy_dtype)
    for row, (top, left, values) in zip(batch, maps, strict=True):
        row[top : top + values.shape[0], left : left + values.shape[1]] = values
    return batch


def picture_keys(arrays: Sequence[np.ndarray], salt: str) -> list[bytes]:
    digests = [hashlib.sha256(f"{salt} {image.shape}".encode()) for image in arrays[0]]
    for rows in arrays:
        for digest, row in zip(digests, rows, strict=True):
            digest.update(np.ascontiguousarray(row).view(np.uint8).data)
    return [digest.digest() for digest in digests]


class FeatureStore:
    """Once it is full, only pictures that the running stage has not asked for make room.

    A stage goes round all its pictures, so dropping the least recent would keep none that it needs.
    """

    def __init__(self, budget_bytes: float) -> None:
        self._room = budget_bytes
        self._used: dict[bytes, list[Cropped]] = {}
        self._earlier: dict[bytes, list[Cropped]] = {}

    def begin_stage(self) -> None:
        self._earlier, self._used = self._earlier | self._used, {}

    def get(self, key: bytes) -> list[Cropped] | None:
        if key in self._earlier:
            self._used[key] = self._earlier.pop(key)
        return self._used.get(key)

    def offer(self, key: bytes, maps: list[Cropped]) -> None:
        while self._room < _size(maps) and self._earlier:
            self._room += _size(self._earlier.pop(next(iter(self._earlier))))
        if self._room >= _size(maps):
            self._used[key] = maps
            self._room -= _size(maps)


def _size(maps: list[Cropped]) -> int:
    return sum(each.values.nbytes for each in maps)
