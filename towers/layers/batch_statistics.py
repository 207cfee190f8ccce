"""Batch norm in training: by the mean and variance of all towers' real samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from towers.internals.custom_gradients import with_gradient
from towers.layers import moments

Results = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # Outputs, new moving mean, new moving variance.


@dataclass(frozen=True)
class BatchStatistics:
    """Towers exchange each channel's count, sum and sum of squares, unless `all_sum` is None.

    Being centred on each tower first, and float64 from there on, those lose nothing that float32
    could hold when the mean is taken out again.
    """

    gamma: tf.Tensor
    beta: tf.Tensor
    epsilon: float
    moving: tuple[tf.Tensor, tf.Tensor]
    decay: float
    all_sum: Callable[[tf.Tensor], tf.Tensor] | None

    def normalize(self, images: tf.Tensor, real: tf.Tensor | None) -> Results:
        if real is not None or not moments.can_fuse(images):
            return self._by_the_textbook(images, real)
        return self._fused_over_towers(images) if self.all_sum else self._fused_alone(images)

    def _fused_alone(self, images: tf.Tensor) -> Results:
        outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=images,
            scale=self.gamma,
            offset=self.beta,
            mean=self.moving[0],
            variance=self.moving[1],
            epsilon=self.epsilon,
            exponential_avg_factor=1 - self.decay,
        )
        return outputs, mean, variance

    def _by_the_textbook(self, images: tf.Tensor, real: tf.Tensor | None) -> Results:
        weights = tf.ones(tf.shape(images)[:1]) if real is None else real
        pixels = tf.cast(tf.shape(images)[1] * tf.shape(images)[2], tf.float64)
        count = tf.cast(tf.reduce_sum(weights), tf.float64) * pixels
        own = _sums(count, *map(_wide, moments.weighted_moments(images, weights)))
        count, mean, variance = _moments(self.all_sum(own) if self.all_sum else own)
        scale = self.gamma * self._narrow(tf.math.rsqrt(variance + self.epsilon))
        outputs = moments.scale_and_shift(images, self._narrow(mean), scale, self.beta)
        if real is not None:
            # Or a gradient could reach the real samples from the padding, through the statistics.
            outputs *= tf.cast(real, outputs.dtype)[:, None, None, None]
        return outputs, *self._moved(count, mean, variance)

    def _fused_over_towers(self, images: tf.Tensor) -> Results:
        """The backward pass is the fused kernel's, corrected from this tower's moments to all's."""
        assert self.all_sum
        size, narrow = math.prod(images.shape[:-1]), self._narrow
        _, centre, unbiased, *kept = moments.fused_normalize(
            images, self.gamma, self.beta, self.epsilon
        )
        centre, unbiased = tf.stop_gradient(centre), tf.stop_gradient(unbiased)

        def through_sums(upstream: tf.Tensor) -> list[tf.Tensor]:
            _, by_sum, by_squares = tf.unstack(upstream, 3)
            slope = 2 * by_squares
            level = narrow(by_sum + slope * _wide(centre))
            return [moments.scale_and_shift(images, centre, narrow(slope), level)]

        own = _sums(size, _wide(centre), _wide(unbiased) * ((size - 1) / size))
        own = with_gradient(own, [images], through_sums)
        totals = self.all_sum(own)
        count, mean, variance = _moments(totals)
        inverse = tf.math.rsqrt(variance + self.epsilon)
        scale = _wide(self.gamma) * inverse

        def through_outputs(upstream: tf.Tensor) -> list[tf.Tensor]:
            _, own_mean, own_variance = _moments(own)  # From `own`, so that they have gradients.
            own_inverse = tf.math.rsqrt(own_variance + self.epsilon)
            by_images, along_own, by_beta, *_ = tf.raw_ops.FusedBatchNormGradV3(
                y_backprop=upstream,
                x=images,
                scale=narrow(scale / own_inverse),
                reserve_space_1=kept[0],
                reserve_space_2=kept[1],
                reserve_space_3=kept[2],
                epsilon=self.epsilon,
            )
            along_own, level = _wide(along_own), _wide(by_beta)
            along = (along_own / own_inverse + (own_mean - mean) * level) * inverse
            # The kernel has gone through this tower's moments: undo that, and go through all's.
            by_own = _by_sums(scale / size, level, along_own * own_inverse, own_mean)
            by_totals = _by_sums(-scale / count, level, along * inverse, mean)
            return [by_images, by_own, by_totals, narrow(along), by_beta]

        outputs = moments.fused_scale_and_shift(images, narrow(mean), narrow(scale), self.beta)
        sources = [images, own, totals, self.gamma, self.beta]
        return with_gradient(outputs, sources, through_outputs), *self._moved(count, mean, variance)

    def _moved(
        self, count: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        unbiased, share = variance * count / tf.maximum(count - 1, 1), 1 - self.decay
        return (
            self.moving[0] * self.decay + self._narrow(mean) * share,
            self.moving[1] * self.decay + self._narrow(unbiased) * share,
        )

    def _narrow(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, self.gamma.dtype)


def _wide(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float64)


def _sums(count: tf.Tensor | int, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    return count * tf.stack([tf.ones_like(mean), mean, variance + tf.square(mean)])


def _moments(sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The count, which is at least 1, the mean and the biased variance."""
    count, total, squares = tf.unstack(sums, 3)
    count = tf.maximum(count, 1)
    mean = total / count
    return count, mean, tf.maximum(squares / count - tf.square(mean), 0)


def _by_sums(factor: tf.Tensor, level: tf.Tensor, slope: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    """The gradient of `_sums` that gives each value x: factor * (level + slope * (x - mean))."""
    return factor * tf.stack([tf.zeros_like(level), level - slope * mean, slope / 2])
