"""A memory of good parts: a cell is suspect if it is far from all that good pictures showed.

It follows PatchCore (Roth, Pemula, Zepeda, Schölkopf, Brox and Gehler, CVPR, 2022), with a memory
for each backbone, whitened features, and distances relative to the remembered patches' spacing.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from towers import Collect, Context, Source, Stage, UserError
from towers.data.source import Subset
from towers.data.splits.held_out import NEW_PART, PART
from towers.models import cells
from towers.models.backbones.joined import FeatureMap
from towers.models.common import upcast
from towers.models.memory import bank, weighing
from towers.models.memory.poses import with_copies

Tensors = Mapping[str, tf.Tensor]

CELL = 8  # Of its map, in pixels.
STAGES = ("remember", "weigh")
_MOST_PATCHES = 50_000
_CANDIDATES = 60_000  # Patches to choose from, of which each picture offers an equal share.
_PEAK_CELLS = 32
_FAR = 1e9


class Memory:
    """`size` is the number of patches that it keeps for each backbone."""

    def __init__(self, size: int) -> None:
        if not 1 <= size <= _MOST_PATCHES:
            raise UserError(f"memory must be from 1 to {_MOST_PATCHES}, not {size}.")
        self._size = size
        self._offered = 0  # Patches of each picture, to choose from. A trained run collects none.
        self._remember = Collect(self._fit, gathers=("patches", PART), over=with_copies)
        self._weigh = Collect(
            lambda collected, _: weighing.fit(collected["evidence"], self._pictures),
            gathers="evidence",
            over=lambda source: Subset(source, weighing.picks(source)),
        )

    def stages(self, after: str | tuple[str, ...] = ()) -> list[Stage]:
        common: dict[str, Any] = {"batch_size": 4, "follows": True}
        return [
            Stage("remember", scopes="memory", needs=after, collect=self._remember, **common),
            Stage("weigh", scopes="weigh", needs="remember", collect=self._weigh, **common),
        ]

    def suit(self, source: Source) -> None:
        """Takes the training samples."""
        pictures = weighing.pictures_of(source)
        self._pictures = pictures[weighing.picks(source)]
        if len(np.unique(pictures[source.labels == 0])) < 2:
            raise UserError(
                "A memory of good parts needs at least two different good pictures, so that one "
                "can judge the other. Add some; five to twenty make a start."
            )
        self._offered = max(max(_CANDIDATES, 4 * self._size) // len(with_copies(source)), 1)

    def evidence(
        self,
        patches: Mapping[str, FeatureMap],
        batch: Tensors,
        context: Context,
        *others: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """The log-odds of a defect in each cell and each picture, and what the stages collect.

        `others` holds each picture's log-odds by the model's heads, if it has any.
        """
        part, maps = batch.get(PART), []
        inside = cells.covering(upcast(cells.inside_of(batch)), CELL)
        for scope, each in patches.items():
            with tf.compat.v1.variable_scope(f"memory/{scope}"):
                distances = self._distances(each.values, part)
            covered = upcast(each.inside)
            total, weight = (
                cells.regrid(x, each.stride, inside, CELL) for x in (distances * covered, covered)
            )
            maps.append(total / tf.maximum(weight, 1e-6))
        logs = tf.math.log(tf.add_n(maps) / len(maps) * inside + bank.LEAST_DISTANCE)
        peak = cells.peak_of(logs, _PEAK_CELLS)
        gain = _stored("weigh/gain", [], logs.dtype, weighing.STEEPNESS)
        shift = _stored("weigh/shift", [], logs.dtype)

        collected = {}
        if self._offered and context.stage.name == "remember":
            collected = self._offers(patches, context) | {PART: batch[PART]}
        elif self._offered and context.stage.name == "weigh":
            columns = [batch[PART], batch["label"], peak, *others]
            collected = {"evidence": tf.stack([tf.cast(each, peak.dtype) for each in columns], 1)}
        return gain * logs + shift, gain * peak + shift, collected

    def _distances(self, values: tf.Tensor, part: tf.Tensor | None) -> tf.Tensor:
        """To the nearest patch of another part, in units of the spacing around that patch."""
        (height, width, channels), dtype = values.shape[1:], values.dtype
        depth = min(channels, bank.DEPTH)
        rows = tf.reshape(values, [-1, channels]) - _stored("mean", [channels], dtype)
        rows = tf.reshape(
            rows @ _stored("basis", [channels, depth], dtype), [-1, height * width, depth]
        )
        squares = tf.reduce_sum(tf.square(rows), 2, keepdims=True)
        # One product gives all scaled squares: see `bank.as_factors`.
        rows = tf.concat([rows, squares, tf.ones_like(squares)], 2)
        factors = _stored("factors", [depth + 2, self._size], dtype)[None]
        owners = _stored("owners", [self._size], dtype)
        if part is not None:
            own = tf.cast(part, dtype)[:, None, None]
            is_own = tf.cast(tf.equal(owners, own) & tf.not_equal(own, NEW_PART), dtype)
            factors += is_own * tf.one_hot(depth + 1, depth + 2, _FAR, dtype=dtype)[:, None]
        nearest = tf.reduce_min(rows @ factors, 2)
        return tf.reshape(tf.sqrt(tf.maximum(nearest, 0)), [-1, height, width, 1])

    def _offers(self, patches: Mapping[str, FeatureMap], context: Context) -> dict[str, tf.Tensor]:
        """All backbones' in one row a picture, which `_fit` takes apart."""
        offers = {scope: self._offer(each, context) for scope, each in patches.items()}
        self._shapes = {scope: each.shape[1:] for scope, each in offers.items()}
        return {"patches": tf.concat(list(map(cells.rows_of, offers.values())), 1)}

    def _offer(self, patches: FeatureMap, context: Context) -> tf.Tensor:
        """Random cells, those of the picture first. The last column is 1 for those."""
        height, width, channels = patches.values.shape[1:]
        inside = upcast(patches.inside)
        rows = tf.reshape(
            tf.concat([patches.values, inside], -1), [-1, height * width, channels + 1]
        )
        lots = context.random_uniform([height * width]) + tf.cast(cells.rows_of(inside), tf.float32)
        chosen = tf.math.top_k(lots, min(self._offered, height * width)).indices
        return tf.gather(rows, chosen, batch_dims=1)

    def _fit(self, collected: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
        fitted, rest = dict[str, Any](), collected["patches"]
        for scope, (count, columns) in self._shapes.items():
            own, rest = np.split(rest, [count * columns], axis=1)
            rows, owners = own.reshape(-1, columns), np.repeat(collected[PART], count)
            is_inside = rows[:, -1] > 0
            kept = bank.remember(rows[is_inside, :-1], owners[is_inside], self._size)
            fitted |= {f"memory/{scope}/{name}": value for name, value in kept.items()}
        return fitted


def _stored(name: str, shape: list[int], dtype: tf.DType, first: float = 0) -> tf.Tensor:
    initializer = tf.compat.v1.constant_initializer(first)
    return tf.compat.v1.get_variable(name, shape, dtype, initializer, trainable=False)
