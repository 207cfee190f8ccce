"""SegDecNet's features with `--pretrained`: a small net on top of a frozen ResNet."""

from __future__ import annotations

import tensorflow as tf
import tf_slim as slim

from towers import Context, layers
from towers.models.cells import enlarge, shrink_like
from towers.models.common import upcast
from towers.models.resnet import Clear

_WIDTH = 64
_DROPPED = 0.5  # The share of the ResNet's channels that a training sample does without.
# Without these, a plain surface's noise would be stretched, and a large defect would dim all else.
_LEAST_CONTRAST, _LEAST_DEVIATION = 0.15, 0.01  # As a share of the mean, and of white.


def evenly_lit(image: tf.Tensor) -> tf.Tensor:
    """Each image with a mean of 0 and a deviation of up to 1, whatever its exposure."""
    mean, variance = tf.nn.moments(upcast(image), [1, 2, 3], keepdims=True)
    variance += tf.square(_LEAST_CONTRAST * mean) + _LEAST_DEVIATION**2
    return tf.cast((upcast(image) - mean) * tf.math.rsqrt(variance), image.dtype)


def clearing(padding: tf.Tensor) -> Clear:
    """Sets a map of any grid to 0 on the padding, so a small image is seen as if it stood alone.

    Its edge then looks as the input's own edge does. Mirrored, a chipped edge would look whole.
    """
    inside, grids = 1 - tf.cast(padding[..., None], tf.float32), {}

    def clear(net: tf.Tensor) -> tf.Tensor:
        if (grid := tuple(net.shape[1:3])) not in grids:
            grids[grid] = shrink_like(inside, net)
        return net * tf.cast(grids[grid], net.dtype)

    return clear


def adapt(frozen: list[tf.Tensor], context: Context, clear: Clear) -> tf.Tensor:
    """Features on the finer grid of the ResNet's two."""
    fine, coarse = frozen
    net = _project(fine, context, clear, "fine")
    net += enlarge(_project(coarse, context, clear, "coarse"), 2, fine)
    with slim.arg_scope([slim.conv2d], normalizer_fn=None):
        net = clear(layers.conv2d(clear(tf.nn.relu(net)), _WIDTH, 3, scope="conv1"))
        # A wide view tells a large, faint defect from a part that looks so all over.
        around = layers.conv2d(slim.avg_pool2d(net, 4, 4, "SAME"), _WIDTH, 3, scope="around")
        return clear(layers.conv2d(net + enlarge(around, 4, net), _WIDTH, 1, scope="conv2"))


def _project(features: tf.Tensor, context: Context, clear: Clear, scope: str) -> tf.Tensor:
    """Standardises each channel, drops some, and mixes the rest by a 1x1 convolution.

    The first two act on each sample's copy of the kernel, which is far smaller than its features.
    """
    height, width, channels = features.shape[1:]
    rows = tf.reshape(features, [-1, height * width, channels])
    with tf.compat.v1.variable_scope(scope):
        inside = tf.reshape(clear(tf.ones_like(features[..., :1])), [-1, height * width, 1])
        mean, variance = _moments_so_far(rows, inside, context)
        kernel = tf.compat.v1.get_variable("weights", [channels, _WIDTH], mean.dtype)
        biases = tf.compat.v1.get_variable("biases", [_WIDTH], mean.dtype, tf.zeros_initializer())
    kept = layers.dropout(tf.ones_like(upcast(rows[:, 0])), context, _DROPPED)
    # The floor is for channels that this data never excites.
    scales = kept * tf.math.rsqrt(variance + 0.01 * tf.reduce_mean(variance) + 1e-8)
    kernels = scales[..., None] * kernel / 2
    shifts = biases - mean[None, None] @ kernels
    mixed = rows @ tf.cast(kernels, rows.dtype) + tf.cast(shifts, rows.dtype)
    return tf.reshape(mixed, [-1, height, width, _WIDTH])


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
