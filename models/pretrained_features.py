"""SegDecNet's features with `--pretrained`: a small net on top of a frozen ResNet."""

from __future__ import annotations

import tensorflow as tf
import tf_slim as slim

from towers import Context, layers
from towers.models.cells import enlarge
from towers.models.common import widen

_WIDTH = 64
_DROPPED = 0.2  # The share of the ResNet's channels that a training sample does without.
# Without these, a plain surface's noise would be stretched, and a large defect would dim all else.
_LEAST_CONTRAST, _LEAST_DEVIATION = 0.15, 0.01  # As a share of the mean, and of white.


def evenly_lit(image: tf.Tensor) -> tf.Tensor:
    """Each image with a mean of 0 and a deviation of up to 1, whatever its exposure."""
    mean, variance = tf.nn.moments(widen(image), [1, 2, 3], keepdims=True)
    variance += tf.square(_LEAST_CONTRAST * mean) + _LEAST_DEVIATION**2
    return tf.cast((widen(image) - mean) * tf.math.rsqrt(variance), image.dtype)


def adapt(frozen: list[tf.Tensor], context: Context) -> tf.Tensor:
    """Features on the finer grid of the ResNet's two."""
    fine, coarse = frozen
    net = _project(fine, context, "fine") + enlarge(_project(coarse, context, "coarse"), 2, fine)
    with slim.arg_scope([slim.conv2d], normalizer_fn=None):
        net = layers.conv2d(tf.nn.relu(net), _WIDTH, 3, scope="conv1")
        # A wide view tells a large, faint defect from a part that looks so all over.
        around = layers.conv2d(slim.avg_pool2d(net, 4, 4, "SAME"), _WIDTH, 3, scope="around")
        return layers.conv2d(net + enlarge(around, 4, net), _WIDTH, 1, scope="conv2")


def _project(features: tf.Tensor, context: Context, scope: str) -> tf.Tensor:
    """Standardises each channel, drops some, and mixes the rest by a 1x1 convolution.

    The first two act on each sample's copy of the kernel, which is far smaller than its features.
    """
    height, width, channels = features.shape[1:]
    rows = tf.reshape(features, [-1, height * width, channels])
    with tf.compat.v1.variable_scope(scope):
        mean, variance = _moments_so_far(rows, context)
        kernel = tf.compat.v1.get_variable("weights", [channels, _WIDTH], mean.dtype)
        biases = tf.compat.v1.get_variable("biases", [_WIDTH], mean.dtype, tf.zeros_initializer())
    kept = layers.dropout(tf.ones_like(widen(rows[:, 0])), context, _DROPPED)
    # The floor is for channels that this data never excites.
    scales = kept * tf.math.rsqrt(variance + 0.01 * tf.reduce_mean(variance) + 1e-8)
    kernels = scales[..., None] * kernel / 2
    shifts = biases - mean[None, None] @ kernels
    mixed = rows @ tf.cast(kernels, rows.dtype) + tf.cast(shifts, rows.dtype)
    return tf.reshape(mixed, [-1, height, width, _WIDTH])


def _moments_so_far(rows: tf.Tensor, context: Context) -> tuple[tf.Tensor, tf.Tensor]:
    """Each channel's mean and variance over all earlier steps.

    Unlike a batch norm's, they are the same in training and in use, and need no exchange between
    towers: the engine averages the towers' updates.
    """
    values = widen(tf.gather(rows, tf.range(0, rows.shape[1], 7), axis=1))  # A sample is enough.

    def kept(name: str, shape: list[int], first: float) -> tf.Tensor:
        initializer = tf.compat.v1.constant_initializer(first)
        return tf.compat.v1.get_variable(name, shape, values.dtype, initializer, trainable=False)

    channels = [values.shape[-1]]
    steps, mean, square = (
        kept("steps", [], 0),
        kept("mean", channels, 0),
        kept("square", channels, 1),
    )
    if context.trains(tf.compat.v1.get_variable_scope().name):
        real = tf.ones_like(context.keys) if context.real is None else context.real
        shares = tf.cast(real, values.dtype)[:, None]
        shares /= tf.maximum(tf.reduce_sum(shares), 1)
        context.update(steps, steps + 1)
        for old, each in ((mean, values), (square, tf.square(values))):
            new = tf.reduce_sum(tf.reduce_mean(each, 1) * shares, 0)
            context.update(old, old + (new - old) / (steps + 1))
    return mean, tf.maximum(square - tf.square(mean), 0)
