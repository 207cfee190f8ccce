"""The first layer on a frozen net's features."""

from __future__ import annotations

import tensorflow as tf

from towers import Context, layers
from towers.models.common import upcast

_DROPPED = 0.5  # The share of the frozen channels that a training sample does without.


def project(
    features: tf.Tensor, inside: tf.Tensor, depth: int, context: Context, scope: str
) -> tf.Tensor:
    """Standardises each channel, drops some, and mixes the rest by a 1x1 convolution.

    The first two act on each sample's copy of the kernel, which is far smaller than its features.
    """
    height, width, channels = features.shape[1:]
    rows = tf.reshape(features, [-1, height * width, channels])
    with tf.compat.v1.variable_scope(scope):
        inside = tf.reshape(inside, [-1, height * width, 1])
        mean, variance = _moments_so_far(rows, inside, context)
        kernel = tf.compat.v1.get_variable("weights", [channels, depth], mean.dtype)
        biases = tf.compat.v1.get_variable("biases", [depth], mean.dtype, tf.zeros_initializer())
    kept = layers.dropout(tf.ones_like(upcast(rows[:, 0])), context, _DROPPED)
    # The floor is for channels that this data never excites.
    scales = kept * tf.math.rsqrt(variance + 0.01 * tf.reduce_mean(variance) + 1e-8)
    kernels = scales[..., None] * kernel / 2
    shifts = biases - mean[None, None] @ kernels
    mixed = rows @ tf.cast(kernels, rows.dtype) + tf.cast(shifts, rows.dtype)
    return tf.reshape(mixed, [-1, height, width, depth])


def _moments_so_far(
    rows: tf.Tensor, inside: tf.Tensor, context: Context
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each channel's mean and variance over all earlier steps, in the rows that are `inside`.

    Unlike a batch norm's, they are the same in training and in use, and need no exchange between
    towers: the engine averages the towers' updates.
    """
    picks = tf.range(0, rows.shape[1], 7)  # A sample is enough.
    values, inside = (upcast(tf.gather(each, picks, axis=1)) for each in (rows, inside))

    def kept(name: str, shape: list[int], first: float) -> tf.Tensor:
        initializer = tf.compat.v1.constant_initializer(first)
        return tf.compat.v1.get_variable(name, shape, values.dtype, initializer, trainable=False)

    channels = [values.shape[-1]]
    steps, covered = kept("steps", [], 0), kept("covered", [1], 1)
    mean, square = kept("mean", channels, 0), kept("square", channels, 1)
    if context.trains(tf.compat.v1.get_variable_scope().name):
        real = tf.ones_like(context.keys) if context.real is None else context.real
        shares = tf.cast(real, values.dtype)[:, None]
        shares /= tf.maximum(tf.reduce_sum(shares), 1)
        context.update(steps, steps + 1)
        for old, each in ((covered, inside), (mean, values), (square, tf.square(values))):
            new = tf.reduce_sum(tf.reduce_mean(each, 1) * shares, 0)
            context.update(old, old + (new - old) / (steps + 1))
    mean, square = (each / tf.maximum(covered, 1e-6) for each in (mean, square))
    return mean, tf.maximum(square - tf.square(mean), 0)
