"""Per-channel moments and scaling of NHWC tensors, on the fused batch norm kernels.

On a CPU those are several times as fast as reductions and broadcasts, and they accumulate
16-bit floats in float32. They have no float64 form, so that takes the textbook route.
"""

from __future__ import annotations

import math

import tensorflow as tf

from towers.internals.custom_gradients import with_gradient


def statistics_dtype(inputs: tf.Tensor) -> tf.DType:
    return tf.float64 if inputs.dtype == tf.float64 else tf.float32


def can_fuse(inputs: tf.Tensor) -> bool:
    """Not with one value a channel, for which cuDNN divides by zero."""
    is_known = inputs.dtype != tf.float64 and inputs.shape.is_fully_defined()
    return is_known and math.prod(inputs.shape[:-1]) > 1


def fused_normalize(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, ...]:
    """Normalise by the inputs' own moments.

    Also gives the mean, the unbiased variance, and three tensors that the gradient's kernel needs.
    """
    return tuple(
        tf.raw_ops.FusedBatchNormV3(
            x=inputs, scale=gamma, offset=beta, mean=[], variance=[], epsilon=epsilon
        )
    )


def weighted_moments(inputs: tf.Tensor, real: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each channel's mean and biased variance over the samples where `real` is 1, else zeros."""
    values = tf.cast(inputs, statistics_dtype(inputs))
    real = tf.cast(real, values.dtype)
    shares = real[:, None] / tf.maximum(tf.reduce_sum(real), 1)
    mean = tf.reduce_sum(tf.reduce_mean(values, [1, 2]) * shares, 0)
    # Masked before squaring, which could overflow on padding.
    squares = tf.square((values - mean) * real[:, None, None, None])
    return mean, tf.reduce_sum(tf.reduce_mean(squares, [1, 2]) * shares, 0)


def scale_and_shift(
    inputs: tf.Tensor, mean: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor
) -> tf.Tensor:
    """`(inputs - mean) * scale + shift` by channel, differentiable in all four."""
    if inputs.dtype == tf.float64:
        return (inputs - mean) * scale + shift

    # The kernel's own gradient has no deterministic form on a GPU, and forces two transposes.
    def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
        wide, zeros = tf.cast(upstream, scale.dtype), tf.zeros_like(scale)
        by_shift = tf.reduce_sum(wide, [0, 1, 2])
        by_scale = tf.reduce_sum(wide * (tf.cast(inputs, scale.dtype) - mean), [0, 1, 2])
        by_inputs = scale_and_shift(upstream, zeros, scale, zeros)
        return [by_inputs, -by_shift * scale, by_scale, by_shift]

    return with_gradient(
        fused_scale_and_shift(inputs, mean, scale, shift), [inputs, mean, scale, shift], gradient
    )


def fused_scale_and_shift(
    inputs: tf.Tensor, mean: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor
) -> tf.Tensor:
    """As `scale_and_shift`, for callers that supply the gradient."""
    return tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=scale,
        offset=shift,
        mean=mean,
        variance=tf.fill(inputs.shape[-1:], 0.5),
        epsilon=0.5,  # Together they divide by exactly 1.
        is_training=False,
    )[0]
