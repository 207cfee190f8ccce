"""Maps of cells, each a square of an image's pixels: moving between grids, and pooling them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tf_slim as slim

_DEEPEST_FALL = 6.0  # In log-odds.


def max_pool(net: tf.Tensor) -> tf.Tensor:
    return slim.max_pool2d(net, 2, padding="SAME")


def dilate(cells: tf.Tensor, by: int = 1) -> tf.Tensor:
    return slim.max_pool2d(cells, 2 * by + 1, stride=1, padding="SAME")


def enlarge(net: tf.Tensor, factor: int, like: tf.Tensor) -> tf.Tensor:
    """Repeats each cell `factor` times a side, and cuts what sticks out of the grid of `like`."""
    repeated = tf.nn.depth_to_space(tf.tile(net, [1, 1, 1, factor**2]), factor)
    return tf.slice(repeated, [0, 0, 0, 0], [-1, *like.shape[1:3], -1])  # Faster than brackets.


def inside_of(batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """[samples, height, width, 1] in the image's type: 1 on the picture, and 0 on its padding."""
    if "padding" in batch:
        return 1 - tf.cast(batch["padding"][..., None], batch["image"].dtype)
    return tf.ones_like(batch["image"][..., :1])


def covering(pixels: tf.Tensor, stride: int) -> tf.Tensor:
    """Each cell's maximum, on a grid that starts at the top left and may stick out beyond."""
    if stride == 1:
        return pixels
    margins = [[0, -side % stride] for side in pixels.shape[1:3]]
    wide = slim.max_pool2d(
        tf.pad(tf.cast(pixels, tf.float32), [[0, 0], *margins, [0, 0]]), stride, stride
    )
    return tf.cast(wide, pixels.dtype)


def regrid(net: tf.Tensor, stride: int, like: tf.Tensor, new_stride: int) -> tf.Tensor:
    """Interpolates linearly onto the grid of `like`. The strides are the cells' sides in pixels."""
    if stride == new_stride:
        return net

    def weights(old: int, new: int) -> tf.Tensor:
        centres = np.clip((np.arange(new) + 0.5) * new_stride / stride - 0.5, 0, old - 1)
        return tf.constant(
            np.maximum(1 - abs(centres[:, None] - np.arange(old)), 0)[None], net.dtype
        )

    (height, width, channels), (rows, columns) = net.shape[1:], like.shape[1:3]
    net = weights(height, rows) @ tf.reshape(net, [-1, height, width * channels])
    net = weights(width, columns) @ tf.reshape(net, [-1, width, channels])
    return tf.reshape(net, [-1, rows, columns, channels])


def log_odds(probabilities: tf.Tensor, margin: float) -> tf.Tensor:
    """The margin keeps those of 0 and 1 finite."""
    return tf.math.log((probabilities + margin) / (1 - probabilities + margin))


def shrink_like(target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """A cell is a defect if any of its pixels is. Pooling like the backbone keeps them aligned."""
    while target.shape[1] > logits.shape[1] or target.shape[2] > logits.shape[2]:
        target = max_pool(target)
    if target.shape[1:3] != logits.shape[1:3]:
        target = tf.image.resize(target, logits.shape[1:3], "nearest")
    return tf.cast(target, logits.dtype)


def rows_of(cells: tf.Tensor) -> tf.Tensor:
    return tf.reshape(cells, [-1, math.prod(cells.shape[1:])])


def mean_of_highest(cells: tf.Tensor, count: int) -> tf.Tensor:
    """One value a sample."""
    rows = rows_of(cells)
    return tf.reduce_mean(tf.math.top_k(rows, min(count, rows.shape[1])).values, 1)


def peak_of(odds: tf.Tensor, count: int) -> tf.Tensor:
    """A mean of the highest cells, in which the n-th counts 1 / sqrt(n). One value a sample.

    A defect raises several cells and a speck of dirt one, so it ranks images better than the
    maximum. None counts as far below the highest, or a small defect would drown in its background.
    """
    rows = rows_of(odds)
    weights = np.arange(1, min(count, rows.shape[1]) + 1) ** -0.5
    highest = tf.math.top_k(rows, len(weights)).values
    highest = tf.maximum(highest, highest[:, :1] - _DEEPEST_FALL)
    return tf.reduce_sum(highest * (weights / weights.sum()), 1)


def weighted_mean(cells: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """One value a sample, which is 0 where all its weights are."""
    total, weight = (tf.reduce_sum(rows_of(each), 1) for each in (cells * weights, weights))
    return tf.math.divide_no_nan(total, weight)
