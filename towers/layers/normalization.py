"""Normalisers for slim's `normalizer_fn`, whose results do not depend on the tower count."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_slim as slim

from towers.context import Context
from towers.errors import UserError
from towers.layers import moments
from towers.layers.batch_statistics import BatchStatistics

Initializer = Callable[..., Any]
_ZEROS, _ONES = tf.compat.v1.zeros_initializer(), tf.compat.v1.ones_initializer()


@slim.add_arg_scope
def instance_norm(
    inputs: tf.Tensor,
    epsilon: float = 1e-3,
    gamma_initializer: Initializer = _ONES,
    scope: str | None = None,
) -> tf.Tensor:
    """Normalise each channel of each NHWC image by its own mean and variance."""
    _check_rank("instance_norm", inputs, 4)
    with tf.compat.v1.variable_scope(scope, "InstanceNorm"):
        gamma, beta = _gamma_and_beta(inputs, gamma_initializer)
        if not moments.can_fuse(inputs) or inputs.shape[1:3] == (1, 1):
            return _normalize_groups(inputs, inputs.shape[-1], gamma, beta, epsilon)
        images = tf.split(inputs, inputs.shape[0]) if inputs.shape[0] > 1 else [inputs]
        return tf.concat([moments.fused_normalize(x, gamma, beta, epsilon)[0] for x in images], 0)


@slim.add_arg_scope
def group_norm(
    inputs: tf.Tensor,
    groups: int = 32,
    epsilon: float = 1e-5,
    gamma_initializer: Initializer = _ONES,
    scope: str | None = None,
) -> tf.Tensor:
    """Normalise each sample over `groups` sets of neighbouring channels."""
    _check_rank("group_norm", inputs, 2, 4)
    if groups < 1 or inputs.shape[-1] % groups:
        raise UserError(
            f"group_norm cannot split {inputs.shape[-1]} channels into {groups} equal groups. "
            "Set `groups` to a divisor of the channel count."
        )
    with tf.compat.v1.variable_scope(scope, "GroupNorm"):
        gamma, beta = _gamma_and_beta(inputs, gamma_initializer)
        return _normalize_groups(inputs, groups, gamma, beta, epsilon)


@slim.add_arg_scope
def layer_norm(
    inputs: tf.Tensor, epsilon: float = 1e-6, affine: bool = True, scope: str | None = None
) -> tf.Tensor:
    """Normalise over the last axis alone. Unless it is `affine`, it has no gamma and beta."""
    _check_rank("layer_norm", inputs, 2, 3, 4, 5)
    values = tf.cast(inputs, moments.statistics_dtype(inputs))
    centred = values - tf.reduce_mean(values, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    outputs = centred * tf.math.rsqrt(variance + epsilon)
    if affine:
        with tf.compat.v1.variable_scope(scope, "LayerNorm"):
            gamma, beta = _gamma_and_beta(inputs, _ONES)
        outputs = outputs * gamma + beta
    return tf.cast(outputs, inputs.dtype)


@slim.add_arg_scope
def batch_norm(
    inputs: tf.Tensor,
    context: Context,
    decay: float = 0.9,
    epsilon: float = 1e-5,
    per_tower: bool = False,
    gamma_initializer: Initializer = _ONES,
    scope: str | None = None,
) -> tf.Tensor:
    """Normalise each channel over the real samples of the global batch.

    The moving statistics stand in whenever this step does not train the layer. `per_tower` saves
    the exchange between towers, at the price of a result that depends on their number.
    """
    _check_rank("batch_norm", inputs, 2, 4)
    with tf.compat.v1.variable_scope(scope, "BatchNorm") as variable_scope:
        images = inputs if inputs.shape.rank == 4 else inputs[:, None, None]
        gamma, beta = _gamma_and_beta(inputs, gamma_initializer)
        moving = (
            _per_channel("moving_mean", inputs, _ZEROS, trainable=False),
            _per_channel("moving_variance", inputs, _ONES, trainable=False),
        )
        if not context.trains(variable_scope.name):
            # Keeps TensorFlow from fusing convolution, norm and activation into one op, which it
            # does even for activations that the op lacks, such as tanh.
            images, scale = (
                tf.ensure_shape(images, images.shape),
                tf.math.rsqrt(moving[1] + epsilon),
            )
            outputs = moments.scale_and_shift(images, moving[0], gamma * scale, beta)
        else:
            if per_tower:
                text = "Batch norm is per tower, so the result depends on the number of towers."
                context.notice(text, depends_on_towers=True)
            all_sum = None if per_tower or context.is_only_tower else context.all_sum
            norm = BatchStatistics(gamma, beta, epsilon, moving, decay, all_sum)
            outputs, *updated = norm.normalize(images, context.real)
            for variable, value in zip(moving, updated, strict=True):
                context.update(variable, value)
        return outputs if inputs.shape.rank == 4 else tf.squeeze(outputs, [1, 2])


def _normalize_groups(
    inputs: tf.Tensor, groups: int, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tf.Tensor:
    shape, channels = tf.shape(inputs), inputs.shape[-1]
    values = tf.reshape(tf.cast(inputs, gamma.dtype), [shape[0], -1, channels])

    def group_mean(values: tf.Tensor) -> tf.Tensor:
        by_channel = tf.reshape(tf.reduce_mean(values, 1), [-1, 1, groups, channels // groups])
        spread = tf.reduce_mean(by_channel, 3, keepdims=True) + tf.zeros_like(by_channel)
        return tf.reshape(spread, [-1, 1, channels])

    centred = values - group_mean(values)
    outputs = centred * (gamma * tf.math.rsqrt(group_mean(tf.square(centred)) + epsilon)) + beta
    outputs = tf.reshape(tf.cast(outputs, inputs.dtype), shape)
    outputs.set_shape(inputs.shape)
    return outputs


def _gamma_and_beta(inputs: tf.Tensor, initializer: Initializer) -> tuple[tf.Tensor, tf.Tensor]:
    return _per_channel("gamma", inputs, initializer), _per_channel("beta", inputs, _ZEROS)


def _per_channel(
    name: str, inputs: tf.Tensor, initializer: Initializer, trainable: bool = True
) -> tf.Tensor:
    dtype = moments.statistics_dtype(inputs)
    variable = tf.compat.v1.get_variable(
        name, inputs.shape[-1:], dtype, initializer, trainable=trainable
    )
    return tf.convert_to_tensor(variable)


def _check_rank(layer: str, inputs: tf.Tensor, *ranks: int) -> None:
    if inputs.shape.rank not in ranks or inputs.shape[-1] is None:
        raise UserError(
            f"{layer} got a tensor of shape {inputs.shape}. Reshape it to rank "
            f"{' or '.join(map(str, ranks))}, with a known number of channels last."
        )
