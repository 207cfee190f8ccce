"""Takes the exposure out of a picture."""

from __future__ import annotations

import tensorflow as tf

from towers.models.common import upcast

# Without these, a plain surface's noise would be stretched, and a large defect would dim all else.
_LEAST_CONTRAST, _LEAST_DEVIATION = 0.15, 0.01  # As a share of the mean, and of white.


def evenly_lit(image: tf.Tensor) -> tf.Tensor:
    """Each image with a mean of 0 and a deviation of up to 1, whatever its exposure."""
    mean, variance = tf.nn.moments(upcast(image), [1, 2, 3], keepdims=True)
    variance += tf.square(_LEAST_CONTRAST * mean) + _LEAST_DEVIATION**2
    return tf.cast((upcast(image) - mean) * tf.math.rsqrt(variance), image.dtype)


def as_a_photograph(image: tf.Tensor) -> tf.Tensor:
    """Evenly lit, with the mean and deviation that a net from ImageNet expects."""
    return 0.45 + 0.225 * evenly_lit(image)
