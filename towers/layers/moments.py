"""Per-channel moments and scaling of NHWC tensors, on the fused batch norm kernels.

On a CPU those are several times as fast as reductions and broadcasts, and they accumulate
bfloat16 in float32. They have no float64 form, so that takes the textbook route.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import tensorflow as tf


def statistics_dtype(inputs: tf.Tensor) -> tf.DType:
    return tf.float64 if inputs.dtype == tf.float64 else tf.float32


def can_fuse(inputs: tf.Tensor) -> bool:
    return inputs.dtype != tf.float64 and inputs.shape.is_fully_defined()


def fused_normalize(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Normalise by the inputs' own moments. Also gives the mean and the unbiased variance."""
    return tf.raw_ops.FusedBatchNormV3(
        x=inputs, scale=gamma, offset=beta, mean=[], variance=[], epsilon=epsilon
    )[:3]


def channel_moments(inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the biased variance of each channel, both differentiable."""
    if not can_fuse(inputs):
        return weighted_moments(inputs, tf.ones(tf.shape(inputs)[:1]))
    count, ones = math.prod(inputs.shape[:-1]), tf.ones(inputs.shape[-1:])

    @tf.custom_gradient
    def moments(inputs: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Callable[..., tf.Tensor]]:
        _, mean, unbiased = fused_normalize(inputs, ones, ones, 1.0)

        def gradient(by_mean: tf.Tensor, by_variance: tf.Tensor) -> tf.Tensor:
            return scale_and_shift(inputs, mean, 2 * by_variance / count, by_mean / count)

        return (mean, unbiased * ((count - 1) / count)), gradient

    return moments(inputs)


def weighted_moments(inputs: tf.Tensor, real: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """As `channel_moments`, over the samples where `real` is 1. Zeros if there are none."""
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
    # The fused kernel has no gradient for its mean, so that one goes by way of the shift.
    centre = tf.stop_gradient(mean)
    return tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=scale,
        offset=shift + (centre - mean) * scale,
        mean=centre,
        variance=tf.fill(inputs.shape[-1:], 0.5),
        epsilon=0.5,  # Together they divide by exactly 1.
        is_training=False,
    )[0]
