"""A small net that says which pixels of the flagged cells belong to the defect.

The mask marks every cell that a defect touches, and so overstates a small defect several times.
This net works on a grid of two pixels. It sends no gradient into the net that finds defects,
and it learns from one small window of each image, so it costs little to train.
"""

from __future__ import annotations

import tensorflow as tf
import tf_slim as slim

from towers import Context, layers
from towers.models.cells import dilate, rows_of, weighted_mean
from towers.models.common import HE_NORMAL, upcast

_WINDOW = 32  # In cells of the outline.
_WIDTH, _HINTS = 16, 7
_SURER = 9


def outline_of(
    image: tf.Tensor,
    features: tf.Tensor,
    mask: tf.Tensor,
    truth: tf.Tensor,
    known: tf.Tensor,
    context: Context,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The sharp map, and one loss a sample. `truth` and `known` are 0 or 1 for each pixel."""
    mask = tf.stop_gradient(mask)
    pixels, truth, known = (_halved(each) for each in (image, truth, known))
    with slim.arg_scope([slim.conv2d], normalizer_fn=None, weights_initializer=HE_NORMAL):
        hints = layers.conv2d(
            tf.stop_gradient(features), _HINTS, 1, activation_fn=tf.tanh, scope="hints"
        )
        hints = tf.concat([2 * mask - 1, upcast(hints)], -1)
        size = pixels.shape[1:3]
        logits = _logits(pixels, tf.image.resize(hints, size))
        # It only says where. Within the defect the mask's value shows, so regions can be ranked.
        logits += _SURER * tf.nn.relu(logits)
        outline = tf.minimum(tf.sigmoid(logits), _like(tf.image.resize(dilate(mask), size), logits))

        window = _window_on(truth, context)
        logits = _logits(_cut(pixels, window), _at(hints, window, size))
    truth, known = (tf.cast(_cut(each, window), logits.dtype) for each in (truth, known))
    losses = tf.nn.sigmoid_cross_entropy_with_logits(truth, logits)
    has_defect = tf.cast(tf.reduce_max(truth, [1, 2, 3], keepdims=True) > 0, logits.dtype)
    return outline[..., 0], weighted_mean(losses, known * has_defect)


def _logits(pixels: tf.Tensor, hints: tf.Tensor) -> tf.Tensor:
    """Untrained, it repeats the mask, which is the first of the hints."""
    with tf.compat.v1.variable_scope("net", reuse=tf.compat.v1.AUTO_REUSE):
        net = tf.concat([pixels, tf.cast(hints, pixels.dtype)], -1)
        for number in (1, 2, 3):
            net = layers.conv2d(net, _WIDTH, 3, scope=f"conv{number}")
        faint = tf.compat.v1.random_normal_initializer(stddev=1e-3)
        net = layers.conv2d(net, 1, 1, activation_fn=None, weights_initializer=faint, scope="out")
    return 4 * upcast(net) + _like(hints[..., :1], upcast(net))  # 4 gives sure answers sooner.


def _like(values: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, other.dtype)


def _halved(values: tf.Tensor) -> tf.Tensor:
    return slim.avg_pool2d(values, 2, padding="SAME")


def _window_on(truth: tf.Tensor, context: Context) -> list[tf.Tensor]:
    """Each sample's rows and columns. They hold a random point on the edge of a defect."""
    height, width = truth.shape[1:3]
    marked = tf.cast(truth > 0, tf.float32)
    counts = tf.cumsum(rows_of(marked * (1.01 + dilate(-marked))), 1)
    which, *shifts = tf.unstack(context.random_uniform([3]), axis=1)
    point = tf.reduce_sum(tf.cast(counts < which[:, None] * counts[:, -1:], tf.int32), 1)
    window = []
    for place, shift, side in zip(
        (point // width, point % width), shifts, (height, width), strict=True
    ):
        length = min(_WINDOW, side)
        start = place - tf.cast((0.25 + shift / 2) * length, tf.int32)
        window.append(tf.clip_by_value(start, 0, side - length)[:, None] + tf.range(length))
    return window


def _cut(values: tf.Tensor, window: list[tf.Tensor]) -> tf.Tensor:
    rows = tf.gather(values, window[0], axis=1, batch_dims=1)
    return tf.gather(rows, window[1], axis=2, batch_dims=1)


def _at(coarse: tf.Tensor, window: list[tf.Tensor], size: tf.TensorShape) -> tf.Tensor:
    """The window of `tf.image.resize(coarse, size)`, without computing the rest."""
    weights = []
    for places, side, cells in zip(window, size, coarse.shape[1:3], strict=True):
        centres = (tf.cast(places, coarse.dtype) + 0.5) * (cells / side) - 0.5
        centres = tf.clip_by_value(centres, 0, cells - 1)[..., None]
        weights.append(tf.nn.relu(1 - tf.abs(centres - tf.range(cells, dtype=coarse.dtype))))
    down, across = weights[0][:, None], weights[1][:, None]
    planes = down @ tf.transpose(coarse, [0, 3, 1, 2])
    return tf.transpose(tf.matmul(planes, across, transpose_b=True), [0, 2, 3, 1])
