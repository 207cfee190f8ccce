"""What a tower may know beyond its slice of the batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf

from towers.internals.row_loop import each_row

if TYPE_CHECKING:
    from towers.stage import Stage


class TowerDependence(str):
    """A notice that says why a result depends on the number of towers."""


class Frozen(NamedTuple):
    """One call of `Context.frozen`."""

    pictures: list[tf.Tensor]
    rows: tf.Tensor  # The samples to compute: all, unless it is fed.
    results: list[tf.Tensor]  # For those rows. Fed, they spare the computation.


@dataclass(kw_only=True)
class Context:
    """Handed to `Model.tower`, and by the model to the layers that need it."""

    training: bool
    stage: Stage
    num_classes: int
    dtype: tf.DType  # Of activations. Variables are cast to the type that a layer asks for.
    progress: tf.Tensor  # From 0 to 1 over the stage's schedule.
    keys: tf.Tensor  # One int64 a sample, fixed by seed, stage, step and place in the batch.
    real: tf.Tensor | None  # 1.0 a real sample and 0.0 a padded one; None if all are real.
    all_sum: Callable[[tf.Tensor], tf.Tensor]  # Over all towers and hosts; differentiable.
    num_kinds: int = 0  # Of defects, where the data tells several apart.
    is_only_tower: bool = False  # It holds the whole batch, so a layer may leave `all_sum` out.
    # The global batch's rows in order, without padding; differentiable.
    all_gather: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    position: tf.Tensor = None  # Each sample's row in the global batch, as int32; 0 if padded.
    # Whether the run's current stages have trained a scope; None if the run does not know.
    has_trained: Callable[[str], bool | None] = field(default=lambda scope: None)
    outer_norms: bool = False  # Whether an `arg_scope`'s normaliser reaches built-in backbones.

    # A copy by `dataclasses.replace` shares these, so nothing that it is told gets lost.
    updates: list[tuple[tf.Tensor, tf.Tensor]] = field(default_factory=list)
    reusables: list[tf.Tensor] = field(default_factory=list)
    frozen_calls: list[Frozen] = field(default_factory=list)
    # These must not start from random weights.
    pretrained_scopes: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    draws: list[Sequence[int]] = field(default_factory=list)  # The shape of each.

    def __post_init__(self) -> None:
        if self.position is None and self.keys is not None:
            self.position = tf.range(tf.size(self.keys))

    def trains(self, scope: str) -> bool:
        """Whether this step changes the variables under `scope`."""
        return self.training and self.stage.trains(scope)

    def update(self, variable: tf.Tensor, value: tf.Tensor) -> None:
        """Give a non-trainable variable a new value, once the step proves finite.

        The towers' values are averaged, weighted by their real samples. The state of a layer that
        the stage does not train keeps its value.
        """
        self.updates.append((variable, value))

    def reusable(self, tensor: tf.Tensor) -> tf.Tensor:
        """Mark a per-sample result of the frozen net, which a stage with `views` may cache."""
        if not (self.training and self.stage.views):
            return tensor
        self.reusables.append(tf.identity(tensor))
        # An op that asks a fed tensor for its shape still has it computed, so they ask this one.
        return tf.ensure_shape(self.reusables[-1], tensor.shape)

    def frozen(
        self, function: Callable[..., list[tf.Tensor]], pictures: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Returns `function(*pictures)`: maps of a net that no stage trains.

        They may depend only on those pictures. Training computes them once for each picture,
        whatever the stage. It takes one sample at a time, so no slicing changes a bit.
        """
        count, dtype = pictures[0].shape[0], pictures[0].dtype
        if count is None or tf.executing_eagerly():  # In an export, or in `towers.debug`.
            return list(map(tf.stop_gradient, function(*pictures)))
        rows = tf.compat.v1.placeholder_with_default(tf.range(count), [None])
        maps = each_row(lambda row: function(*row), [tf.gather(x, rows) for x in pictures], dtype)
        call = Frozen(list(pictures), rows, list(map(tf.stop_gradient, maps)))
        self.frozen_calls.append(call)
        return [tf.ensure_shape(each, [count, *each.shape[1:]]) for each in call.results]

    def notice(self, text: str, *, depends_on_towers: bool = False) -> None:
        """Tell the user something once. With the flag, `towers check` gives it as a cause."""
        if text not in self.notices:
            self.notices.append(TowerDependence(text) if depends_on_towers else text)

    def random_uniform(self, shape: Sequence[int]) -> tf.Tensor:
        """Float32 in [0, 1), of shape [samples, *shape]; a sample gets the same on any tower."""
        self.draws.append(shape)
        first = len(self.draws) << 40  # Each draw has a range of counters to itself.
        counters = tf.bitcast(tf.range(first, first + math.prod(shape), dtype=tf.int64), tf.uint64)
        # SplitMix64 over all samples at once; TensorFlow's generators take one seed a call.
        bits = tf.bitcast(self.keys, tf.uint64)[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            shifted = tf.bitwise.right_shift(bits, np.uint64(shift))
            bits = tf.bitwise.bitwise_xor(bits, shifted) * np.uint64(factor)
        top = tf.cast(tf.bitwise.right_shift(bits, np.uint64(40)), tf.float32)
        return tf.reshape(top / 2**24, [-1, *shape])
