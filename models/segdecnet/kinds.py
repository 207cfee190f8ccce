"""The head that tells the kinds of defect apart, cell by cell."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from towers import Context, layers
from towers.models.cells import shrink_like, weighted_mean
from towers.models.common import upcast

_WEIGHT = 0.3  # Of its loss, beside the mask's.


def kinds_of(
    features: tf.Tensor, mask: tf.Tensor, batch: Mapping[str, tf.Tensor], context: Context
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each cell's probabilities, given that it is a defect, and one loss a sample."""
    count = context.num_kinds
    logits = upcast(layers.conv2d(features, count, 1, activation_fn=None, normalizer_fn=None))
    logits = tf.cast(tf.image.resize(logits, mask.shape[1:3]), mask.dtype)
    marked = shrink_like(tf.cast(batch["kind_mask"], tf.float32)[..., None], logits)
    target = tf.one_hot(tf.cast(marked[..., 0], tf.int32) - 1, count, dtype=logits.dtype)
    # A defect without a mask teaches its kind where the net finds it.
    found = tf.stop_gradient(mask / (tf.reduce_max(mask, [1, 2], keepdims=True) + 1e-9)) ** 4
    whole = tf.one_hot(tf.cast(batch["kind"], tf.int32), count, dtype=logits.dtype)[:, None, None]
    target = tf.where(batch["has_mask"][:, None, None, None] > 0, target, whole * found)
    loss = weighted_mean(-tf.nn.log_softmax(logits), target)
    return tf.nn.softmax(logits), _WEIGHT * loss
