"""Gives a tensor a gradient of our own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf


def with_gradient(
    result: tf.Tensor, inputs: Sequence[tf.Tensor], gradient: Callable[..., Sequence[tf.Tensor]]
) -> tf.Tensor:
    """`result`, whose upstream gradient `gradient` turns into one for each of `inputs`."""

    @tf.custom_gradient
    def attach(*tensors: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Sequence[tf.Tensor | None]]]:
        return tensors[0], lambda upstream: [None, *gradient(upstream)]

    return attach(result, *inputs)


def shaped_like(tensor: tf.Tensor, gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """A tensor's gradient, dense and with all that is known of its shape."""
    dense = tf.convert_to_tensor(gradient)
    dense.set_shape(tensor.shape)
    return dense
