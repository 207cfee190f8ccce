"""Random layers whose draws follow the sample, not the tower."""

from __future__ import annotations

import tensorflow as tf
import tf_slim as slim

from towers.context import Context
from towers.errors import UserError


@slim.add_arg_scope
def dropout(
    inputs: tf.Tensor, context: Context, rate: float = 0.5, scope: str | None = None
) -> tf.Tensor:
    """In training, zero a share `rate` of the values and scale the rest to keep the mean."""
    if not 0 <= rate < 1:
        raise UserError(f"dropout got rate={rate}. Give the share to drop, from 0 to below 1.")
    if not context.training or rate == 0:
        return inputs
    with tf.name_scope(scope or "Dropout"):
        kept = context.random_uniform(inputs.shape[1:].as_list()) >= rate
        return inputs * tf.cast(kept, inputs.dtype) / (1 - rate)
