"""Which sample stands at each place of each step's global batch, and with what randomness.

All of it is a pure function of seed, stage, step and position. So slicing cannot change it, each
host can work out its own share, and resuming needs no state but the step.
"""

from __future__ import annotations

import functools
import zlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from towers.data.source import Source, lacking_masks

if TYPE_CHECKING:
    from towers.stage import Stage


class Draw(NamedTuple):
    indices: np.ndarray
    keys: np.ndarray  # For the model's randomness, such as dropout.
    view_keys: np.ndarray  # For augmentation.


class Sampler:
    def __init__(self, source: Source, stage: Stage, seed: int) -> None:
        self._stage = stage
        self._seed = mix(np.array([seed]), zlib.crc32(stage.name.encode()))
        drawn = np.flatnonzero(~left_out(source, stage))
        self._pools = _balanced_pools(source, drawn) if stage.balance else [drawn]
        self._order = functools.lru_cache(4 * len(self._pools))(self._shuffle)

    def draw(self, step: int, positions: np.ndarray) -> Draw:
        """Pools take turns, and each runs through its samples in a new order every time."""
        places = step * self._stage.batch_size + positions
        turns, pools = np.divmod(places, len(self._pools))
        indices = np.empty(len(places), np.int64)
        for pool in np.unique(pools):
            epochs, offsets = np.divmod(turns, len(self._pools[pool]))
            for epoch in np.unique(epochs[pools == pool]):
                rows = (pools == pool) & (epochs == epoch)
                indices[rows] = self._order(pool, epoch)[offsets[rows]]
        keys = mix(self._seed, places)
        view_keys = mix(keys, 1)
        if self._stage.views:
            view_keys = mix(mix(~self._seed, indices), view_keys % self._stage.views)
        return Draw(indices, keys, view_keys)

    def _shuffle(self, pool: int, epoch: int) -> np.ndarray:
        # Sorting hashes, unlike NumPy's generators, gives the same order in every version.
        members = self._pools[pool]
        return members[np.argsort(mix(mix(mix(self._seed, -1 - epoch), pool), members))]


def left_out(source: Source, stage: Stage) -> np.ndarray:
    """With no mask to place it on, a window may miss its defect. But no class is dropped whole."""
    lacking = lacking_masks(source) if stage.window else np.zeros(len(source), bool)
    return lacking & np.isin(source.labels, source.labels[~lacking])


def _balanced_pools(source: Source, drawn: np.ndarray) -> list[np.ndarray]:
    """One a class. Where few of a class have a mask, those few get half of its turns."""
    lacking, labels = lacking_masks(source), source.labels
    classes = [drawn[labels[drawn] == label] for label in np.unique(labels[drawn])]
    is_scarce = [0.5 < lacking[members].mean() < 1 for members in classes]
    if not any(is_scarce):
        return classes
    return [
        members[lacking[members] == half] if scarce else members
        for half in (False, True)
        for members, scarce in zip(classes, is_scarce, strict=True)
    ]


def mix(keys: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """New int64 keys, unrelated for different arguments (SplitMix64)."""
    counters = np.atleast_1d(values).astype(np.uint64) + np.uint64(1)
    bits = keys.astype(np.uint64) + counters * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> np.uint64(31))).astype(np.int64)


def uniforms(keys: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each key."""
    return (mix(keys[:, None], np.arange(count)).astype(np.uint64) >> np.uint64(11)) / 2.0**53


def evenly_spaced(length: int, most: int) -> list[int]:
    """Up to `most` indices below `length`, with the first and the last among them."""
    return list(np.unique(np.linspace(0, length - 1, most if length else 0).astype(int)).tolist())
