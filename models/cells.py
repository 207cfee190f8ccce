"""Maps of cells, each a square of an image's pixels: moving between grids, and losses on them."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf
import tf_slim as slim

_DEEPEST_DEFECT = 8  # In cells; distances to the edge are capped here.
_DEEPEST_FALL = 6.0  # In log-odds.
_NO_LOSS = 1e4  # Above any real one, so that it is never the least.


def max_pool(net: tf.Tensor) -> tf.Tensor:
    return slim.max_pool2d(net, 2, padding="SAME")


def dilate(cells: tf.Tensor, by: int = 1) -> tf.Tensor:
    return slim.max_pool2d(cells, 2 * by + 1, stride=1, padding="SAME")


def enlarge(net: tf.Tensor, factor: int, like: tf.Tensor) -> tf.Tensor:
    """Repeats each cell `factor` times a side, and cuts what sticks out of the grid of `like`."""
    repeated = tf.nn.depth_to_space(tf.tile(net, [1, 1, 1, factor**2]), factor)
    return tf.slice(repeated, [0, 0, 0, 0], [-1, *like.shape[1:3], -1])  # Faster than brackets.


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


def hardest_cells(losses: tf.Tensor, target: tf.Tensor, known: tf.Tensor, count: int) -> tf.Tensor:
    """One loss a sample, from the cells that decide its verdict.

    A mean over all cells barely feels the one speck that raises a false alarm, so only the
    `count` worst cells of the background count. Those beside a defect are left out, as are
    those that are not `known`. A defect adds half its mean loss, and half that of its best cell.
    """
    background = mean_of_highest(losses * (1 - dilate(target)) * known, count)
    best = tf.reduce_min(rows_of(tf.where(target > 0, losses, _NO_LOSS + 0 * losses)), 1)
    has_defect = tf.cast(tf.reduce_max(rows_of(target), 1) > 0, losses.dtype)
    # A cell among many of its like counts less, so a small defect is not lost beside a large one.
    weights = tf.math.divide_no_nan(target, slim.avg_pool2d(target, 9, stride=1, padding="SAME"))
    return background + (weighted_mean(losses, weights) + has_defect * best) / 2


def multiple_instance_loss(logits: tf.Tensor) -> tf.Tensor:
    """The loss of a defective image without a mask: its likeliest cells should be defects."""
    return tf.nn.softplus(-mean_of_highest(logits, 2)) / 2


def centre_weights(target: tf.Tensor) -> tf.Tensor:
    """(D / max D)² inside the mask, D the distance to its edge, where labels are least sure."""
    distance = inner = target
    for _ in range(_DEEPEST_DEFECT - 1):
        inner = -dilate(-inner)
        distance += inner
    deepest = tf.reduce_max(distance, [1, 2, 3], keepdims=True)
    return 1 - target + tf.math.divide_no_nan(distance, deepest) ** 2
