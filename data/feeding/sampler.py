"""Which sample stands at each place of each step's global batch, and with what randomness.

All of it is a pure function of seed, stage, moment and position. So slicing cannot change it, each
host can work out its own share, and resuming needs no state but the moment's.
"""

from __future__ import annotations

import functools
import zlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from towers.data.feeding.moment import Moment
from towers.data.source import Source, lacking_masks
from towers.errors import UserError

if TYPE_CHECKING:
    from towers.stage import Stage


class Draw(NamedTuple):
    indices: np.ndarray
    keys: np.ndarray  # For the model's randomness, such as dropout.
    view_keys: np.ndarray  # For augmentation.


class Sampler:
    def __init__(self, source: Source, stage: Stage, seed: int) -> None:
        self._source, self._stage = source, stage
        self._seed = mix(np.array([seed]), zlib.crc32(stage.name.encode()))
        self._is_drawn = ~left_out(source, stage)
        drawn = np.flatnonzero(self._is_drawn)
        self._pools = _balanced_pools(source, drawn) if stage.balance else [drawn]
        self._order = functools.lru_cache(4 * len(self._pools))(self._shuffle)

    def draw(self, step: int, positions: np.ndarray, now: Moment | None = None) -> Draw:
        """`step` counts from 0."""
        places = step * self._stage.batch_size + positions
        if self._stage.sampler:
            indices = self._by_lot(step, self._own_pools(now or Moment()))[positions]
        else:
            indices = self._in_turn(places)
        keys = mix(self._seed, places)
        view_keys = mix(keys, 1)
        if self._stage.views:
            view_keys = mix(mix(~self._seed, indices), view_keys % self._stage.views)
        return Draw(indices, keys, view_keys)

    def _in_turn(self, places: np.ndarray) -> np.ndarray:
        """Pools take turns, and each runs through its samples in a new order every time."""
        turns, pools = np.divmod(places, len(self._pools))
        indices = np.empty(len(places), np.int64)
        for pool in np.unique(pools):
            epochs, offsets = np.divmod(turns, len(self._pools[pool]))
            for epoch in np.unique(epochs[pools == pool]):
                rows = (pools == pool) & (epochs == epoch)
                indices[rows] = self._order(pool, epoch)[offsets[rows]]
        return indices

    def _shuffle(self, pool: int, epoch: int) -> np.ndarray:
        # Sorting hashes, unlike NumPy's generators, gives the same order in every version.
        members = self._pools[pool]
        return members[np.argsort(mix(mix(mix(self._seed, -1 - epoch), pool), members))]

    def _by_lot(self, step: int, weights: np.ndarray) -> np.ndarray:
        """A whole batch. Each place of a pool has its own stretch of it, so few samples repeat."""
        places = step * self._stage.batch_size + np.arange(self._stage.batch_size)
        firsts = [next(n for n, x in enumerate(weights) if np.array_equal(x, w)) for w in weights]
        pools, indices = np.array(firsts)[places % len(weights)], np.empty_like(places)
        dice = uniforms(mix(mix(self._seed, places), 2), 2)
        for pool in np.unique(pools):
            members, own = np.flatnonzero(weights[pool]), dice[pools == pool]
            bounds = np.cumsum(weights[pool, members])
            lots = (np.argsort(own[:, 0]) + own[:, 1]) / len(own) * bounds[-1]
            indices[pools == pool] = members[np.searchsorted(bounds[:-1], lots, "right")]
        return indices

    def _own_pools(self, now: Moment) -> np.ndarray:
        """Returns [pools, samples] weights."""
        assert self._stage.sampler
        given, count = self._stage.sampler(self._source, now), len(self._source)
        try:
            rows = np.atleast_2d(np.asarray(given, float))
        except (TypeError, ValueError):
            rows = np.zeros(0)
        problem = ""
        if rows.shape[1:] != (count,):
            problem = f"must return a weight for each of the {count} samples, or a list of such"
        elif not (np.isfinite(rows) & (rows >= 0)).all():
            problem = "gave a weight that is negative or not finite. A loss is NaN at first"
        elif not (rows := rows * self._is_drawn).any(axis=1).all():
            problem = f"leaves pool {np.argmin(rows.any(axis=1)) + 1} without a sample to draw"
        if problem:
            raise UserError(f"At step {now.step}, the sampler of {self._stage.name} {problem}.")
        return rows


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
