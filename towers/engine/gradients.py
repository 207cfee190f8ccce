"""Averaging gradients over towers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


def average_gradients(
    tower_grads: Sequence[Sequence[tuple[Gradient, Any]]],
    weights: Sequence[float] | tf.Tensor | None = None,
    *,
    prescaled: bool = False,
) -> list[tuple[Gradient, Any]]:
    """Turn one list of (gradient, variable) per tower into one such list: their weighted mean.

    `weights` are the towers' numbers of real samples; left out, the towers count equally.
    With `prescaled`, each tower's loss was already scaled by its share of the samples, which
    saves a pass over every gradient, and the mean is a plain sum.

    None counts as zero, and stays None if no tower has a gradient. The result is sparse if all
    parts are. The ops go on the caller's current device.
    """
    towers = [list(grads) for grads in tower_grads]
    if len({len(grads) for grads in towers}) != 1:
        raise ValueError(
            "Expected one or more towers with equally many gradients, "
            f"got lists of lengths {[len(grads) for grads in towers]}."
        )
    if prescaled and weights is not None:
        raise ValueError("Prescaled gradients take no weights.")
    shares = [None] * len(towers) if prescaled else _shares(weights, len(towers))
    averaged = []
    for pairs in zip(*towers, strict=True):
        parts = [
            _scale(gradient, share)
            for (gradient, _), share in zip(pairs, shares, strict=True)
            if gradient is not None
        ]
        averaged.append((_add(parts), pairs[0][1]))
    return averaged


def _shares(weights: Sequence[float] | tf.Tensor | None, towers: int) -> list[Any]:
    if weights is None:
        weights = [1] * towers
    listed = tf.unstack(weights) if tf.is_tensor(weights) else list(weights)
    if len(listed) != towers:
        raise ValueError(f"Got {len(listed)} weights for {towers} towers.")
    counts = tf.stack([tf.cast(weight, tf.float64) for weight in listed])
    return list(tf.unstack(tf.math.divide_no_nan(counts, tf.reduce_sum(counts))))


def _scale(gradient: Any, share: tf.Tensor | None) -> Gradient:
    if share is None:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        values = _scale(gradient.values, share)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    gradient = tf.convert_to_tensor(gradient)
    # An empty tower's mean loss is NaN, and its share of 0 must cancel that.
    return tf.math.multiply_no_nan(gradient, tf.cast(share, gradient.dtype))


def _add(parts: list[Any]) -> Gradient:
    if len(parts) <= 1:
        return parts[0] if parts else None
    if all(isinstance(part, tf.IndexedSlices) for part in parts):
        values = tf.concat([part.values for part in parts], 0)
        indices = tf.concat([tf.cast(part.indices, tf.int64) for part in parts], 0)
        return tf.IndexedSlices(values, indices, parts[0].dense_shape)
    return tf.add_n([tf.convert_to_tensor(part) for part in parts])
