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
    with tf.name_scope(scope or "Dropout"):
        return _dropped("dropout", inputs, context, rate, inputs.shape[1:].as_list())


@slim.add_arg_scope
def stochastic_depth(inputs: tf.Tensor, context: Context, rate: float = 0.1) -> tf.Tensor:
    """As `dropout`, but of whole samples. It is meant for the branch of a residual block."""
    return _dropped("stochastic_depth", inputs, context, rate, [1] * (inputs.shape.rank - 1))


def _dropped(
    layer: str, inputs: tf.Tensor, context: Context, rate: float, shape: list[int]
) -> tf.Tensor:
    if not 0 <= rate < 1:
        raise UserError(f"{layer} got rate={rate}. Give the share to drop, from 0 to below 1.")
    if not context.training or rate == 0:
        return inputs
    return inputs * tf.cast(context.random_uniform(shape) >= rate, inputs.dtype) / (1 - rate)
